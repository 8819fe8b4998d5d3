"""Connecting to a Ray cluster, or starting a local one that makes no connection outside this machine."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from tallyrt.errors import Error, format_exception_message
from tallyrt.utils.optional_imports import import_extra

_LOGGING_OPTIONS = {"log_to_driver": False, "logging_level": logging.ERROR}  # the workers' logs would go to stdout
_LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this applies on Linux too. Ray then binds to loopback, and does not probe a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def connect_to_ray(local_cpu_count: int) -> Iterator[Any]:
    """Yield the `ray` module, connected to the application's cluster, RAY_ADDRESS's, or else a new local one."""
    ray = import_extra("ray", "ray")
    import_extra("ray.data", "ray")
    if ray.is_initialized():
        yield ray
        return
    with ExitStack() as stack:
        local_options = {}
        if os.environ.get("RAY_ADDRESS", "") in ("", "local"):
            stack.enter_context(patch.dict(os.environ, _LOCAL_CLUSTER_ENVIRONMENT))
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))  # set at import
            # Even with the dashboard and usage reports off, Ray starts an API server that queries the cloud providers'
            # metadata services, and no option disables that. If Ray renames this method, `patch` raises.
            stack.enter_context(patch("ray._private.node.Node.start_api_server"))
            resources = {"TPU": 0}  # TPU autodetection would query a metadata service too
            local_options = {
                "address": "local",
                "num_cpus": local_cpu_count,
                "resources": resources,
                "include_dashboard": False,
            }
        stack.callback(ray.shutdown)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(**local_options, **_LOGGING_OPTIONS)
        except (ConnectionError, ValueError) as error:
            raise Error(f"cannot reach Ray: {format_exception_message(error)}") from error
        if sigterm_handler is not None and signal.getsignal(signal.SIGTERM) is not sigterm_handler:
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray has replaced the application's handler
        yield ray
