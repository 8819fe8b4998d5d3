"""The HTTP routes, and the mapping of errors to status codes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tallyrt.errors import Error, ImageError, OutOfMemoryError, PromptError, WorkLimitError, format_exception_message

from .bodies import limit_request_body
from .forms import CacheImageForm, CountForm, Form, PromptForm, read_form
from .metrics import Metrics
from .scheduler import Job
from .service import Service
from .workers import WorkerPool, create_unavailable_error

_PAGE_DIRECTORY = Path(__file__).parent / "page"
_ASSET_MEDIA_TYPES = {"page.css": "text/css"} | dict.fromkeys(["page.js", "api.js", "drawing.js"], "text/javascript")
_logger = logging.getLogger("tallyrt")


def create_app(get_service: Callable[[], Service | None], worker_pool: WorkerPool, metrics: Metrics) -> FastAPI:
    """Return the application. `get_service` returns None until the model is ready.

    Each route's `name` determines its OpenAPI operation ID, and its docstring is its OpenAPI description.
    """
    # FastAPI's own documentation pages load from a CDN.
    app = FastAPI(title="tallyrt", version=version("tallyrt"), docs_url=None, redoc_url=None)

    def require_service() -> Service:
        service = get_service()
        if service is None:
            raise create_unavailable_error("the model is still loading")
        return service

    async def handle_form[FormT: Form](
        request: Request, form_type: type[FormT], handler: Callable[[FormT, Job], Response]
    ) -> Response:
        limited_request = limit_request_body(request, require_service().limits)
        try:
            with worker_pool.reserve_slot():
                async with read_form(limited_request, form_type) as form:
                    return await worker_pool.run_handler(request, partial(handler, form))
        except WorkLimitError as error:
            raise HTTPException(413, str(error)) from None
        except (ImageError, PromptError) as error:
            bundle = require_service().counter.bundle
            raise HTTPException(422, str(error).replace(str(bundle.path), bundle.model)) from None
        except (OutOfMemoryError, MemoryError):
            detail = "the server is out of memory: try again later, or with a smaller image"
            raise create_unavailable_error(detail, retry_after_seconds=5) from None
        except Error as error:
            _logger.error("%s", format_exception_message(error))
            raise HTTPException(500, "the model failed: see the server's log") from None
        except ClientDisconnect:
            return Response(status_code=499)  # only the metrics see this response
        except asyncio.CancelledError:  # uvicorn cancels only requests that exceed the shutdown timeout
            raise create_unavailable_error("the server is shutting down") from None

    @app.post("/count", name="count", openapi_extra=CountForm.build_openapi_extra())
    async def count_objects(request: Request) -> Response:
        """Count what boxes or a prompt show or, with neither, what the model finds. Returns a `--format jsonl` row."""
        return await handle_form(request, CountForm, require_service().count_objects)

    @app.post("/images", name="hold", openapi_extra=CacheImageForm.build_openapi_extra())
    async def cache_image(request: Request) -> Response:
        """Cache an image, so that several counts share its features. Returns `image_id`, `width` and `height`."""
        return await handle_form(request, CacheImageForm, require_service().cache_image)

    @app.post("/prompt", name="prompt", openapi_extra=PromptForm.build_openapi_extra(), response_class=Response)
    async def create_prompt(request: Request) -> Response:
        """Create a prompt file from boxes, for other images."""
        return await handle_form(request, PromptForm, require_service().create_prompt)

    @app.get("/model", name="model")
    async def describe_model() -> dict[str, Any]:
        """Return the served model and the request limits."""
        return require_service().describe_model()

    @app.get("/health", name="health")
    async def check_health() -> JSONResponse:
        """Return 200 while the process is responsive."""
        return JSONResponse({"alive": True})

    @app.get("/ready", name="ready")
    async def check_readiness() -> JSONResponse:
        """Return 503 until the model is loaded and warmed up."""
        return JSONResponse({"ready": bool(require_service())})

    @app.get("/metrics", name="prometheus", response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "index.html")

    @app.get("/page/{name}", include_in_schema=False)
    async def get_page_asset(name: str) -> Response:
        if name not in _ASSET_MEDIA_TYPES:
            raise HTTPException(404)
        return FileResponse(_PAGE_DIRECTORY / name, media_type=_ASSET_MEDIA_TYPES[name])

    schema = app.openapi()
    schema.setdefault("components", {})["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    app.openapi = lambda: schema  # type: ignore[method-assign]
    return app
