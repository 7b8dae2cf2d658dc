import faulthandler
import functools
import os
import signal
import sys

import hypothesis

SECONDS_FOR_AN_EXAMPLE = 120
LONG_RUN_EXAMPLES = os.environ.get("INFERLOOM_FUZZ_EXAMPLES")


def fuzz_settings(examples):
    """INFERLOOM_FUZZ_EXAMPLES raises the count, and makes the examples differ from run to run."""
    count = int(LONG_RUN_EXAMPLES or examples)
    return hypothesis.settings(max_examples=count, derandomize=not LONG_RUN_EXAMPLES)


def fuzz(examples):
    def decorate(test):
        if LONG_RUN_EXAMPLES:
            test.hypothesis.inner_test = _ended_if_it_hangs(test.hypothesis.inner_test)
        return fuzz_settings(examples)(test)

    return decorate


def _ended_if_it_hangs(run_example):
    """A timer of processor time ends the process with a traceback, even inside a loop in C."""
    faulthandler.register(signal.SIGPROF, file=sys.__stderr__, chain=True)

    @functools.wraps(run_example)
    def run(*arguments, **keywords):
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_AN_EXAMPLE)
        try:
            run_example(*arguments, **keywords)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    return run
