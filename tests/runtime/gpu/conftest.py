from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tallyrt.errors import BackendError
from tallyrt.gpu.driver import get_current_device, select_device
from tallyrt.gpu.kernel_module import load_kernel_module
from tallyrt_export.gpu_check.executor import create_executor_pool
from tallyrt_export.ops.local_max_nms import local_max_nms


class FakeKernels:
    """LocalMaxNMS in PyTorch, on the fake driver's memory and streams."""

    def __init__(self, gpu):
        self.gpu, self.launch_count, self.is_capturable = gpu, 0, True

    def nms_workspace(self, problem):
        return problem.height * 100

    def local_max_nms(self, problem, scores, threshold, skip, peaks, count, workspace, stream):
        if stream in self.gpu.capturing and not self.is_capturable:
            raise BackendError("it cannot be captured")

        def run_kernel():
            self.gpu.view_allocation(workspace, self.nms_workspace(problem)).fill(0xFF)
            peak_indices, peak_count = local_max_nms(
                self._view_tensor(scores, "f4", problem.height, problem.width),
                self._view_tensor(threshold, "f4", 1),
                self._view_tensor(skip, "i4", 1),
                problem.capacity,
            )
            self._view_tensor(peaks, "i4", problem.capacity)[:] = peak_indices
            self._view_tensor(count, "i4", 1)[:] = peak_count

        self.launch_count += 1
        self.gpu.enqueue(stream, run_kernel)

    def _view_tensor(self, address, dtype, *shape):
        return torch.from_numpy(self.gpu.view_allocation(address, 4 * np.prod(shape)).view(dtype).reshape(shape))


@pytest.fixture
def fake_kernels(gpu):
    return FakeKernels(gpu)


@pytest.fixture
def fake_executors(fake_kernels):
    """An executor pool on the fake driver, for tests that inspect it or inject failures."""
    return create_executor_pool(get_current_device(), fake_kernels)


@pytest.fixture(params=["fake_driver", "real_driver"])
def kernels(request):
    """The kernels on each driver that this machine can use."""
    if request.param == "fake_driver":
        return request.getfixturevalue("fake_kernels")
    try:
        device = select_device(None)
    except BackendError:
        pytest.skip("this machine has no usable GPU")
    return load_kernel_module(device)


@pytest.fixture
def executors(kernels):
    """An executor pool on each driver. Its "peaks" stage runs LocalMaxNMS, and its "image" stage copies bytes."""
    return create_executor_pool(get_current_device(), kernels)


@pytest.fixture
def create_device_array(executors):
    """Return a function that uploads an array on each driver. Its keywords override the array interface's fields."""

    def upload_array(content, **interface):
        uploaded = executors.run("image", {"x": content.ravel().view(np.uint8)})["y"]
        fields = {"shape": content.shape, "typestr": content.dtype.str, "data": (uploaded.address, False), "version": 2}
        return SimpleNamespace(__cuda_array_interface__=fields | interface, owner=uploaded)

    return upload_array
