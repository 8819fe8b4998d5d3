"""The server's Prometheus metrics."""

from __future__ import annotations

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LATENCY_BUCKETS_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_LABELED_ROUTES = ("/count", "/images", "/prompt")


class Metrics:
    """The collectors of one server, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        histogram = partial(Histogram, labelnames=["route"], buckets=_LATENCY_BUCKETS_SECONDS, registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        self.queue_seconds = histogram("tallyrt_queue_seconds", "Waiting for other requests, after the upload")
        self.compute_seconds = histogram("tallyrt_compute_seconds", "Decoding, counting and writing the answer")
        self.in_flight_requests = gauge("tallyrt_requests_in_hand", "Requests that are uploading, waiting or running")
        self.cache_bytes = gauge("tallyrt_cache_bytes", "Held images and their encodings")
        self._responses = Counter("tallyrt_requests", "Answers", ["route", "status"], registry=self.registry)

    def wrap_with_response_counter(self, app: ASGIApp) -> ASGIApp:
        """Return `app` wrapped in middleware that counts its responses by route and status."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_and_count(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = scope["path"] if scope["path"] in _LABELED_ROUTES else "other"
                    self._responses.labels(route, message["status"]).inc()
                await send(message)

            await app(scope, receive, send_and_count)

        return handle_request
