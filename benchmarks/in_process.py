"""For rows whose contenders all run inside this process: the clock, the texts and the files."""

import itertools
import re
import time
from pydoc_data.topics import topics

from harness import INFERLOOM, output_of, race

# Thread pools spin for a while after their work, which would slow whoever runs next.
SETTLE_SECONDS = 0.25


def timed(work, repetitions=1):
    """Make a runner for `race` that returns the least time of some calls in a row."""

    def run():
        time.sleep(SETTLE_SECONDS)
        samples = []
        for _ in range(repetitions):
            began = time.perf_counter()
            work()
            samples.append(time.perf_counter() - began)
        return min(samples)

    return run


def least_seconds(options, *runners):
    return [min(samples) for samples in race(options, *runners)]


def step_seconds(model, prompt, **options):
    """The times between the pieces of a streamed answer."""
    times = [time.perf_counter() for _ in model.stream(prompt, **options)]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def sentences(count):
    """Different sentences of 6 to 50 words from the language reference, which Python ships."""
    paragraphs = [" ".join(part.split()) for part in "\n\n".join(topics.values()).split("\n\n")]
    found = [text for part in paragraphs for text in re.split(r"(?<=[a-z)\"]\.) (?=[A-Z])", part)]
    whole = [text for text in dict.fromkeys(found) if re.fullmatch(r"[A-Z].*\.", text)]
    chosen = [text for text in whole if 6 <= len(text.split()) <= 50]
    assert len(chosen) >= count, f"this Python has only {len(chosen)} sentences"
    return chosen[:count]


def q8_0_file(options, source):
    path = options.cache / f"{str(source).rpartition('/')[2].lower()}-Q8_0.gguf"
    if not path.exists():
        options.cache.mkdir(parents=True, exist_ok=True)
        output_of(*INFERLOOM, "convert", source, path, "--quantize", "Q8_0")
    return path
