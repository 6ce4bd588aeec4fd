"""How a job's request and result are written in the store. These keys are part of its format, so none may change."""

from collections.abc import Mapping
from typing import Any

from ...client import Result
from ..errors import ApiError
from ..openai_api.requests import ImageRequest, inputs_for_each_image
from ..store.files import new_photo_name, new_picture_name
from ..store.job_record import JobRecord

Document = dict[str, Any]


def write_request(request: ImageRequest, traceparent: str | None) -> tuple[Document, dict[str, bytes]]:
    """Returns the document, and the files that it names. The seed has been chosen, so every try gives the same."""
    inputs, photo_names, photos = {}, {}, {}
    for name, value in request.inputs[0].items():
        if isinstance(value, bytes):
            photo_names[name] = new_photo_name()
            photos[photo_names[name]] = value
        elif name != "job_id":
            inputs[name] = value
    document = {
        "inputs": inputs,
        "photos": photo_names,
        "is_edit": request.is_edit,
        "response_format": request.response_format,
        "compression": request.compression,
        "wants_bytes": request.wants_bytes,
        "sent_as": request.sent_as,
        "warnings": list(request.warnings),
        "embeds_settings": request.embeds_settings,
        "traceparent": traceparent,
    }
    return document, photos


def read_request(job: JobRecord, files: Mapping[str, bytes]) -> ImageRequest:
    """Triton knows each try by its lease, since a gateway that has died may have left an earlier one running."""
    document = job.request
    assert document
    photos = {name: files[file] for name, file in document["photos"].items()}
    return ImageRequest(
        model=job.pipeline,
        job_id=job.lease,
        inputs=inputs_for_each_image({**document["inputs"], **photos, "job_id": job.lease}, job.image_count),
        is_edit=document["is_edit"],
        response_format=document["response_format"],
        compression=document["compression"],
        wants_bytes=document["wants_bytes"],
        is_streamed=False,
        wants_progress=False,
        sent_as=document["sent_as"],
        further_photos=[],
        warnings=tuple(document["warnings"]),
        # Format 1 had no such key.
        embeds_settings=document.get("embeds_settings", False),
    )


def write_pictures(request: ImageRequest, results: list[Result]) -> tuple[Document, dict[str, bytes]]:
    """Returns the document, and the files that it names."""
    by_name = {new_picture_name(result.info["output_format"]): result for result in results}
    document = {
        "pictures": [{"file": name, "info": result.info} for name, result in by_name.items()],
        "response_format": request.response_format,
        "wants_bytes": request.wants_bytes,
    }
    return document, {name: result.data for name, result in by_name.items()}


def write_error(error: ApiError) -> Document:
    return {"error": {"status": error.status, "code": error.code, "message": str(error), "param": error.param}}


def read_error(document: Document) -> ApiError:
    error = document["error"]
    return ApiError(error["status"], error["code"], error["message"], error["param"])
