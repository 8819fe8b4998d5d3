"""Builds one TensorRT plan from one ONNX stage.

Each build runs in a subprocess: the builder can abort, it retains gigabytes, and the caller may be using the lean
runtime.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tallyrt.errors import BackendError, Error, create_gpu_error
from tallyrt.gpu.driver import get_device
from tallyrt.utils.files import write_atomically

from .library import RTX_MODULE, TensorRTLibrary, load_tensorrt

_BUILD_ERROR_STATUS = 3


@dataclass(frozen=True)
class EngineBuildConfig:
    """The arguments of one build. `graph` and `plan` are the paths of its input and output.

    `profile` has the min, opt and max shape of each input. `device` is None only for TensorRT-RTX.
    """

    module: str
    graph: str
    plan: str
    profile: dict[str, list[tuple[int, ...]]]
    device: int | None
    plugins: bool = False
    lean: bool = False

    @property
    def timing_cache(self) -> Path:
        """The path of the timing cache, which all plans in one directory share."""
        return Path(self.plan).with_name("timing.cache")


def build_engine(config: EngineBuildConfig) -> int:
    """Write the plan, and return the number of its plugin layers. Raises `BackendError` if the build fails."""
    with TemporaryDirectory() as link_directory:
        environment = dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, sys.path)))
        if config.module == RTX_MODULE and (spec := find_spec("tensorrt_rtx_libs")) and spec.origin:
            # For a plugin, the parser opens the library by a name that the wheel lacks.
            versioned_library = min(Path(spec.origin).parent.glob("libtensorrt_rtx.so.*"))
            Path(link_directory, "libtensorrt_rtx.so").symlink_to(versioned_library)
            search_path = filter(None, (link_directory, os.getenv("LD_LIBRARY_PATH")))
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(search_path)
        command = [sys.executable, "-m", __name__, json.dumps(asdict(config))]
        process = subprocess.run(
            command, capture_output=True, errors="replace", env=environment, cwd=link_directory, check=False
        )
    if process.returncode == 0:
        return int(process.stdout.split()[-1])
    cause = (process.stderr.strip().splitlines() or [""])[-1]
    if process.returncode != _BUILD_ERROR_STATUS:
        cause = f"the builder exited with status {process.returncode} {cause}"
    raise create_gpu_error(f"cannot build an engine from {config.graph}", cause.strip())


def _create_builder_config(config: EngineBuildConfig, library: TensorRTLibrary, builder: Any, network: Any) -> Any:
    trt, builder_config, profile = library.trt, builder.create_builder_config(), builder.create_optimization_profile()
    for name in (network.get_input(index).name for index in range(network.num_inputs)):
        profile.set_shape(name, *config.profile[name])
    library.check_result(builder_config.add_optimization_profile(profile) >= 0, "add the optimization profile")
    # Without it, every shape takes the memory of the largest.
    builder_config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    if config.module == RTX_MODULE:
        # Otherwise it may allocate during a run, which prevents graph capture.
        builder_config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    builder_config.clear_flag(trt.BuilderFlag.TF32)  # what a graph keeps in fp32 needs more than 10 bits
    if config.lean:
        builder_config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        builder_config.set_flag(trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME)  # so the plan holds no host code
    return builder_config


def _build_in_process(config: EngineBuildConfig) -> int:
    library = load_tensorrt(config.module)
    trt, model = library.trt, Path(config.graph).read_bytes()
    builder = trt.Builder(library.logger)
    if config.plugins:
        library.register_plugins()  # the parser prefers a registered plugin to a node's body
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = library.check_result(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(model, config.graph):  # it needs the path to find external weights
        raise BackendError("; ".join(str(parser.get_error(index)) for index in range(parser.num_errors)))
    builder_config = _create_builder_config(config, library, builder, network)
    cached_timings = config.timing_cache.read_bytes() if config.timing_cache.exists() else b""
    timing_cache = builder_config.create_timing_cache(cached_timings)
    if timing_cache is None or not builder_config.set_timing_cache(timing_cache, False):
        # The file is corrupt, or from another driver.
        timing_cache = library.check_result(builder_config.create_timing_cache(b""), "create a timing cache")
        library.check_result(builder_config.set_timing_cache(timing_cache, False), "set the timing cache")
    plan = library.check_result(builder.build_serialized_network(network, builder_config), "build the engine")
    for path, content in (
        (config.plan, plan),
        (config.timing_cache, library.check_result(timing_cache.serialize(), "save timings")),
    ):
        with write_atomically(path) as temporary:
            temporary.write_bytes(content)
    return sum(network.get_layer(index).type == trt.LayerType.PLUGIN_V3 for index in range(network.num_layers))


def _main(config: EngineBuildConfig) -> None:
    try:
        with nullcontext() if config.device is None else get_device(config.device).make_current():
            print(f"\n{_build_in_process(config)}")
    except (Error, RuntimeError, TypeError) as error:  # the bindings raise TypeError when they cannot make a Builder
        print(*str(error).splitlines(), file=sys.stderr)
        sys.exit(_BUILD_ERROR_STATUS)


if __name__ == "__main__":
    _main(EngineBuildConfig(**json.loads(sys.argv[1])))
