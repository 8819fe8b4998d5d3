"""Access control: a bearer token or, without one, only local programs and the server's own page."""

from __future__ import annotations

import hmac
import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tallyrt.errors import Error

_PUBLIC_PATH_PATTERN = re.compile(r"/(health|ready|openapi\.json|page/[\w.]+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address. No name is resolved, because of DNS rebinding."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_token(token: str | None, host: str) -> None:
    """Raise `Error` if `token` is weak, or is None although `host` is not a loopback address."""
    if token is None and not is_loopback(host):
        raise Error(f"other machines can reach {host!r}, so it needs a token: set TALLYRT_TOKEN or give --token-file")
    if token is not None and not re.fullmatch(r"[!-~]{16,}", token):
        raise Error("the token must be 16 or more ASCII characters with no spaces: `openssl rand -hex 16` makes one")


class AuthMiddleware:
    """Rejects unauthorized requests, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        if self._token is None:
            rejection = _check_host_and_origin(headers)
        else:
            rejection = _reject_unauthenticated(headers, scope["path"], self._token)
        await (rejection or self._app)(scope, receive, send_with_security_headers)


def _reject_unauthenticated(headers: Headers, path: str, token: str) -> Response | None:
    """Return a 401 response, or None if `path` is public or the request has `token`."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    has_token = scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(), token.encode())
    if has_token or _PUBLIC_PATH_PATTERN.fullmatch(path):
        return None
    detail = "the token is missing or wrong: send `Authorization: Bearer TOKEN`"
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


def _check_host_and_origin(headers: Headers) -> Response | None:
    """Return a 403 response if another web site may have sent the request, and otherwise None."""
    host = headers.get("host", "")
    if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
        return JSONResponse({"detail": "without a token, the Host must be localhost or a loopback address"}, 403)
    if headers.get("origin") not in (None, f"http://{host}"):
        return JSONResponse({"detail": "without a token, the Origin must be this server's own page"}, 403)
    return None
