import pytest

from tallyrt_export import torch_kernels


@pytest.fixture
def operators(cpu_kernels, monkeypatch):
    """The `torch_kernels` module, with its operators running the kernels' CPU build on CPU tensors."""
    monkeypatch.setattr(torch_kernels, "get_launch_target", lambda *_: (cpu_kernels, 0))
    return torch_kernels
