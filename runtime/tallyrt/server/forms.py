"""The form of each request. No field is ignored, because a mistyped one would silently give a zero-shot count."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import python_multipart  # noqa: F401 (Starlette would report its absence only at the first upload)
from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError, WithJsonSchema
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from tallyrt.core.settings import MAX_EXEMPLARS

_FileField = Annotated[UploadFile, WithJsonSchema({"type": "string", "format": "binary"})]
_BoxesField = Annotated[
    Json[Annotated[list[tuple[float, float, float, float]], Field(min_length=1, max_length=MAX_EXEMPLARS)]],
    WithJsonSchema({"type": "string", "examples": ["[[305, 16, 365, 72]]"]}),
]
_BOXES_DESCRIPTION = f"JSON: a list of 1 to {MAX_EXEMPLARS} boxes [x1, y1, x2, y2], in pixels of the upright image"


class Form(BaseModel):
    """The base of all forms. A field's description also completes its error message: "`name` must be ..."."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    @classmethod
    def build_openapi_extra(cls) -> dict[str, Any]:
        """Return the OpenAPI request body and security requirement of a route that takes this form."""
        content = {"multipart/form-data": {"schema": cls.model_json_schema()}}
        return {"requestBody": {"required": True, "content": content}, "security": [{"token": []}, {}]}


class CacheImageForm(Form):
    """The fields of POST /images."""

    image: _FileField = Field(description="an uploaded image file")
    preview: bool = Field(False, description="true or false: also return the upright image, as a JPEG data URL")


class ImageForm(Form):
    """The fields that select an image: an upload, or the ID of a cached one."""

    image: _FileField | None = Field(None, description="an uploaded image file")
    image_id: str | None = Field(None, description="the ID that /images returned, instead of `image`")


class PromptForm(ImageForm):
    """The fields of POST /prompt."""

    boxes: _BoxesField = Field(description=_BOXES_DESCRIPTION)


class CountForm(ImageForm):
    """The fields of POST /count."""

    boxes: _BoxesField | None = Field(None, description=_BOXES_DESCRIPTION)
    prompt: _FileField | None = Field(None, description="an uploaded prompt file, instead of `boxes`")
    masks: bool = Field(False, description="true or false: also segment each object")
    threshold: float | None = Field(None, description="the confidence to exceed, instead of the model's rule")
    refine: str | None = Field(None, description="window, full or none")
    scale: float | None = Field(None, description="the factor by which GauNet resizes the image first")
    overlay: bool = Field(False, description="true or false: also return an image of the result, as a JPEG data URL")


@asynccontextmanager
async def read_form[FormT: Form](request: Request, form_type: type[FormT]) -> AsyncIterator[FormT]:
    """Yield the validated form, and close its files on exit. Raises a 4xx `HTTPException` for an invalid request."""
    if request.query_params:
        raise HTTPException(422, "options go in the form, not in the URL")
    if not request.headers.get("content-type", "").startswith(("multipart/form-data", "application/x-www-form-url")):
        raise HTTPException(415, "send a multipart/form-data form, as `curl -F image=@FILE` does")
    try:
        fields = await request.form(max_files=4, max_fields=16)
    except ValueError as error:  # older versions of Starlette propagate the parser's errors
        raise HTTPException(400, "the form is not valid multipart/form-data") from error
    try:
        yield _validate_form(fields, form_type)
    finally:
        await fields.close()


def _validate_form[FormT: Form](fields: FormData, form_type: type[FormT]) -> FormT:
    if repeated_names := [name for name in fields if len(fields.getlist(name)) > 1]:
        raise HTTPException(422, f"`{repeated_names[0]}` is given more than once")
    try:
        return form_type.model_validate(dict(fields))
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
    if name not in form_type.model_fields:
        raise HTTPException(422, f"unknown field {name[:50]!r}; choose from: {', '.join(form_type.model_fields)}")
    raise HTTPException(422, f"`{name}` must be {form_type.model_fields[name].description}")
