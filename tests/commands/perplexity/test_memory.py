import subprocess
import sys

import pytest

from support import cli

# A process of its own, because the peak of a child starts from that of its parent.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_megabytes(*arguments):
    """Of the command or of a worker, whichever is larger."""
    command = [sys.executable, "-c", MEASURE, *cli.PROGRAM, *map(str, arguments), "-t", "1"]
    return int(subprocess.check_output(command)) / (1e6 if sys.platform == "darwin" else 1e3)


def test_memory_is_flat_in_the_length_of_the_text(tiny, saved, story):
    arguments = ("perplexity", "-m", tiny.llama, "-c", 256, "--chunks", 20, "--shuffle")
    one_line = story.replace("\n", " ")
    short, long = (peak_megabytes(*arguments, "-f", saved(one_line * n)) for n in (150, 1000))

    assert long < short + 3  # the 2 million tokens alone would take 8 MB as int32


def test_a_window_of_logits_is_never_held(wide_model, saved, story):
    arguments = ("-m", wide_model, "-f", saved(story * 9), "-c", 8192, "--chunks", 1)

    assert peak_megabytes("perplexity", *arguments) < 400  # its scored half would take 2,100 MB


@pytest.mark.slow
def test_a_comparison_never_holds_a_window_of_logits(wide_model, saved, story):
    arguments = (wide_model, "--quantize", "Q8_0", "-f", saved(story * 9), "-c", 8192)

    assert peak_megabytes("compare", *arguments, "--chunks", 1) < 500
