import pytest
import torch


@pytest.fixture
def one_thread():
    """Each thread numbers its own nodes, so on a GPU eager's order would depend on its past."""
    with torch.autograd.set_multithreading_enabled(False):
        yield
