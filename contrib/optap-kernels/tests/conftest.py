import pytest
import torch


@pytest.fixture(autouse=True)
def _kernels_in_use(monkeypatch):
    """optap's own tests block the kernels, and may run in this process."""
    monkeypatch.delenv("OPTAP_BLOCK", raising=False)
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
