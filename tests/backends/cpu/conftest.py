import os

import pytest

from inferloom_cpu import _native

# other_builds.py names the kernels that its build and processor must choose, and tests only those.
EXPECTED = os.environ.get("INFERLOOM_EXPECTED_KERNELS")


@pytest.fixture(params=[EXPECTED] if EXPECTED else _native.instruction_sets())
def device(request):
    assert EXPECTED in (None, _native.instruction_sets()[0])
    return request.param
