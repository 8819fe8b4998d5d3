"""TensorRT's Python packages, with one logger and one copy of the plugins for the process."""

from __future__ import annotations

import threading
from functools import cache, partial
from importlib import import_module
from typing import Any

from tallyrt.errors import BackendError, create_gpu_error

from .plugins import define_plugin_creators

FULL_MODULE, LEAN_MODULE, RTX_MODULE = "tensorrt", "tensorrt_lean", "tensorrt_rtx"

_registered_creators: list[Any] = []  # the registry only borrows them, and lasts as long as the process


class TensorRTLibrary:
    """One of TensorRT's Python modules, with a logger that collects each thread's errors."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.trt: Any = import_module(module)
        self.version: str = self.trt.__version__
        release = tuple(map(int, self.version.split(".")[:2]))
        if module != RTX_MODULE and not (10, 13) <= release < (12, 0):
            raise BackendError(f"tallyrt needs TensorRT 10.13 to 11.x, and this is {self.version}")
        self._lock = threading.Lock()
        self._errors: dict[int, list[str]] = {}
        trt, errors = self.trt, self._errors

        class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.setdefault(threading.get_ident(), []).append(" ".join(message.split()))

        self.logger = Logger()

    def check_result(self, result: Any, operation: str) -> Any:
        """Return `result`. If it is None or False, raise `BackendError` with the errors that this thread logged."""
        messages = self._errors.pop(threading.get_ident(), [])
        if result is None or result is False:
            raise create_gpu_error(f"TensorRT could not {operation}", "; ".join(messages[:3]) or "it gave no reason")
        return result

    def register_plugins(self) -> None:
        """Register the Python plugins, unless the process already has plugins of their names, such as the C++ ones."""
        registry = self.trt.get_plugin_registry()
        with self._lock:
            registered = {(creator.plugin_namespace, creator.name) for creator in registry.all_creators}
            for creator in define_plugin_creators(self.trt, partial(self.logger.log, self.trt.ILogger.Severity.ERROR)):
                if (creator.plugin_namespace, creator.name) not in registered:
                    _registered_creators.append(creator)
                    self.check_result(
                        registry.register_creator(creator, creator.plugin_namespace), f"register {creator.name}"
                    )


@cache
def load_tensorrt(module: str) -> TensorRTLibrary:
    """Return the process's one `TensorRTLibrary` for `module`. Raises `BackendError` for an unsupported version."""
    return TensorRTLibrary(module)
