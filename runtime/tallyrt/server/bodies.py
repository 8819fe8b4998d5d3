"""Request bodies: limits on their size and transfer rate, and draining after an early response."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .limits import Limits

_MIN_BYTES_PER_SECOND = 20_000
_DRAIN_TIMEOUT_SECONDS = 5


def limit_request_body(request: Request, limits: Limits) -> Request:
    """Return `request` with a body that raises `HTTPException` once it is too large (413) or too slow (408)."""
    received_bytes, deadline = 0, time.monotonic() + limits.stall_timeout_seconds

    def check_size(size: int) -> None:
        if size > limits.max_upload_mb * 1e6:
            raise HTTPException(413, f"the upload is above the limit of {limits.max_upload_mb:g} MB")

    async def receive() -> Message:
        nonlocal received_bytes, deadline
        try:
            message = await asyncio.wait_for(request.receive(), deadline - time.monotonic())
        except TimeoutError:
            detail = f"the upload stalled, or was slower than {_MIN_BYTES_PER_SECOND // 1000} kB/s"
            raise HTTPException(408, detail) from None
        chunk_size = len(message.get("body", b""))
        received_bytes += chunk_size
        check_size(received_bytes)
        deadline = min(deadline + chunk_size / _MIN_BYTES_PER_SECOND, time.monotonic() + limits.stall_timeout_seconds)
        return message

    check_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)


class DrainBodyMiddleware:
    """After a response to a partly read body, discards the rest until a timeout, and then closes the connection.

    Many clients send the whole body before they read. An immediate close would give them a broken pipe, and no status.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = scope["method"] == "POST"

        async def receive_and_track() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_without_finishing(message: Message) -> None:
            if has_unread_body and message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Connection"] = "close"
            elif has_unread_body:
                message["more_body"] = True
            await send(message)

        async def drain_body() -> None:
            while has_unread_body:
                await receive_and_track()

        await self._app(scope, receive_and_track, send_without_finishing)
        if has_unread_body:
            with suppress(TimeoutError):
                await asyncio.wait_for(drain_body(), _DRAIN_TIMEOUT_SECONDS)
            await send({"type": "http.response.body"})
