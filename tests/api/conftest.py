import pytest
import torch


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)
