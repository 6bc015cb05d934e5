import pytest


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreted),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """The CPU runs the references in the first pass, and the kernels in the interpreted one."""
    return request.param
