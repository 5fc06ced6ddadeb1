import pytest
import torch


@pytest.fixture
def two_threads():
    """With one thread the CPU splits no keys."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
