import os

import hypothesis


def fuzz(examples):
    """INFERLOOM_FUZZ_EXAMPLES raises the count, and makes the examples differ from run to run."""
    wanted = os.environ.get("INFERLOOM_FUZZ_EXAMPLES")
    return hypothesis.settings(max_examples=int(wanted or examples), derandomize=not wanted)
