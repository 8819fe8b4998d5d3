"""A thread pool with a bounded queue, for the request handlers."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from .limits import Limits
from .metrics import Metrics
from .scheduler import Job, Scheduler

_MOVING_AVERAGE_WEIGHT = 0.25


def create_unavailable_error(detail: str, retry_after_seconds: float = 1) -> HTTPException:
    """Return a 503 with a Retry-After header of at least one second."""
    return HTTPException(503, detail, {"Retry-After": str(max(1, math.ceil(retry_after_seconds)))})


class WorkerPool:
    """Admits `limits.workers + limits.queue` requests. Each gets a thread, which `scheduler` blocks until its turn."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self.executor = ThreadPoolExecutor(limits.workers + limits.queue, "tallyrt-worker")
        self.scheduler = Scheduler(limits)
        self._limits, self._metrics = limits, metrics
        self._in_flight_count, self._mean_compute_seconds = 0, 0.0
        metrics.in_flight_requests.set_function(lambda: self._in_flight_count)

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Admit one request, or raise a 503 `HTTPException` if the queue is full. Only the event loop may call this.

        A slot is reserved before the body is read, so that the slots also bound the concurrent uploads.
        """
        if self._in_flight_count >= self._limits.workers + self._limits.queue:
            retry_after_seconds = self._mean_compute_seconds / self._limits.workers
            raise create_unavailable_error("the queue is full: try again later", retry_after_seconds)
        self._in_flight_count += 1
        try:
            yield
        finally:
            self._in_flight_count -= 1

    async def run_handler(self, request: Request, handler: Callable[[Job], Response]) -> Response:
        """Run `handler` in a worker thread, and return its response with a Server-Timing header.

        If the client disconnects, the handler's job is canceled, and raises `ClientDisconnect`.
        """
        route, job = request.scope["path"], Job(self.scheduler)

        def run_and_time_handler() -> Response:
            try:
                with job:
                    response = handler(job)
            finally:
                queue_seconds, compute_seconds = job.wait_seconds, job.run_seconds
                self._metrics.queue_seconds.labels(route).observe(queue_seconds)
                self._metrics.compute_seconds.labels(route).observe(compute_seconds)
            self._mean_compute_seconds += _MOVING_AVERAGE_WEIGHT * (compute_seconds - self._mean_compute_seconds)
            timing = f"queue;dur={1000 * queue_seconds:.1f}, compute;dur={1000 * compute_seconds:.1f}"
            response.headers["Server-Timing"] = timing
            return response

        response_future = asyncio.wrap_future(self.executor.submit(run_and_time_handler))
        # After the body, the only message that can arrive is the disconnect.
        disconnect_future: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([response_future, disconnect_future], return_when=asyncio.FIRST_COMPLETED)
            job.cancel()
            return await response_future
        finally:
            job.cancel()
            response_future.cancel()
            disconnect_future.cancel()
            # An exception's traceback references this stack frame, and that cycle would keep the image alive.
            del response_future
