"""The server's lifecycle: listening, warm-up, serving and graceful shutdown."""

from __future__ import annotations

import socket
import threading
import time

import uvicorn

from tallyrt.counters.base import Counter
from tallyrt.counters.replicas import load_replica, route_to_replica
from tallyrt.errors import Error, format_exception_message

from .access import AuthMiddleware, check_token
from .bodies import DrainBodyMiddleware
from .cache import ImageCache
from .limits import Limits
from .metrics import Metrics
from .routes import create_app
from .service import Service, warm_up_counter
from .workers import WorkerPool


class Server:
    """An HTTP server that runs in a background thread inside `with`. It is ready after `attach_counter`."""

    def __init__(
        self, host: str = "127.0.0.1", port: int = 0, token: str | None = None, limits: Limits | None = None
    ) -> None:
        check_token(token, host)
        self._limits, metrics = limits or Limits(), Metrics()
        self._worker_pool, self._cache = WorkerPool(self._limits, metrics), ImageCache(self._limits.cache_mb)
        self._service: Service | None = None
        metrics.cache_bytes.set_function(lambda: self._cache.nbytes)
        app = create_app(lambda: self._service, self._worker_pool, metrics)
        config = uvicorn.Config(
            DrainBodyMiddleware(metrics.wrap_with_response_counter(AuthMiddleware(app, token))),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # a client may put its token in a URL
            timeout_graceful_shutdown=self._limits.shutdown_timeout_seconds,
        )
        self._uvicorn, listener = uvicorn.Server(config), _open_listening_socket(host, port)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{listener.getsockname()[1]}"

    def __enter__(self) -> Server:
        self._thread.start()
        return self

    def attach_counter(self, counter: Counter, refine: str = "window") -> None:
        """Warm `counter` up, and then serve it. `refine` is the default for requests without that field."""
        self._worker_pool.executor.submit(warm_up_counter, counter, refine).result()
        if replica := load_replica(counter):
            counter = route_to_replica(counter, replica, self._worker_pool.scheduler.is_current_job_long)
        self._service = Service(counter, refine, self._limits, self._cache)

    def wait_until_interrupted(self) -> None:
        """Block until a `KeyboardInterrupt`. Raises `Error` if the server's thread ends first."""
        while self._thread.is_alive():
            time.sleep(0.5)  # an interrupted `join` can leave a live thread marked as ended
        raise Error("the server stopped unexpectedly")

    def __exit__(self, *_: object) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()
        self._worker_pool.executor.shutdown(cancel_futures=True)


def _open_listening_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {format_exception_message(error)}") from error
    # asyncio sets this only on sockets that name their protocol. Without it, each response can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
