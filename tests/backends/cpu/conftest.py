import os

import pytest

from inferloom_cpu import _native

# Each differs from the one that it names only in its quantized products.
VARIANTS = {"avx512zen": "avx512", "i8mm": "neon"}
# other_builds.py names the kernels that its build and processor must choose, and tests only those.
EXPECTED = os.environ.get("INFERLOOM_EXPECTED_KERNELS")


def family(name):
    return VARIANTS.get(name, name)


AVAILABLE = _native.instruction_sets()
TESTED = [name for name in AVAILABLE if EXPECTED in (None, name, family(name))]
assert TESTED, f"{EXPECTED} is not among {AVAILABLE}"
BEST_OF_FAMILY = {family(name): name for name in reversed(TESTED)}


@pytest.fixture(params=sorted(BEST_OF_FAMILY.values()))
def device(request):
    assert EXPECTED in (None, AVAILABLE[0], family(AVAILABLE[0]))
    return request.param


@pytest.fixture(params=TESTED)
def product_device(request):
    return request.param
