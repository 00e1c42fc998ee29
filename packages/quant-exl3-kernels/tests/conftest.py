import pytest

import quant_exl3_kernels as kernels


@pytest.fixture(params=["portable", "avx2", "avx512", "cuda"])
def device(request):
    """Runs a test on every code path, and gives the device to put tensors on."""
    if request.param == "cuda":
        yield request.getfixturevalue("gpu")
    elif request.param in kernels.instruction_sets():
        with kernels.instruction_set(request.param):
            yield "cpu"
    else:
        pytest.skip(f"this processor has no {request.param}")


@pytest.fixture
def gpu():
    if reason := kernels.unavailable_reason("cuda"):
        pytest.skip(f"needs a GPU: {reason}")
    return "cuda"
