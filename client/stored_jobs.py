"""The client's calls to a gateway's routes for stored jobs. They are plain HTTP, and no part of Triton's protocol."""

import asyncio
import base64
import json
import time
import uuid
from typing import Any
from urllib.parse import quote

import aiohttp

from .address import Address
from .errors import (
    RESTART_SECONDS,
    AccessDeniedError,
    InvalidRequestError,
    JobNotFoundError,
    PipelineNotFoundError,
    Reason,
    SdtritonError,
    ServerConnectionError,
    ServerError,
    UnavailableError,
)
from .fields import FIELDS
from .result import Result
from .transport import NoAnswerInTimeError, Tensors

# Once a gateway has answered, a call waits this long for it to come back from a restart.
_OUTAGE_SECONDS = 300
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 2
_ERROR_CLASSES = {"model_not_found": PipelineNotFoundError, "job_not_found": JobNotFoundError}
_REASONS = {
    "cancelled": Reason.CANCELLED,
    "deadline_passed": Reason.DEADLINE_PASSED,
    "store_full": Reason.OVERLOADED,
    "unavailable": Reason.INTERRUPTED,
}


class StoredJobsApi:
    """Make it inside the event loop that will use it."""

    def __init__(self, address: Address, timeout: float | None, api_key: str | None) -> None:
        self._address = address
        if address.grpc:
            raise self._not_a_gateway_error()
        self._base_url = f"{'https' if address.tls else 'http'}://{address.target}/v1"
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(timeout))
        self._has_answered = False

    async def submit(self, pipeline: str, tensors: Tensors, idempotency_key: str | None) -> str:
        # With a key, sending it again after a lost answer can't store it twice.
        headers = {"prefer": "respond-async", "idempotency-key": idempotency_key or uuid.uuid4().hex}
        if not (headers["idempotency-key"].isascii() and headers["idempotency-key"].isprintable()):
            raise InvalidRequestError("idempotency_key must be printable ASCII, since it travels in a header")
        _, job = await self._call("POST", "/images/generations", headers=headers, data=_as_form(pipeline, tensors))
        return job["job_id"]

    async def collect(self, job_id: str) -> Result:
        pause = _FIRST_POLL_SECONDS
        while True:
            status, body = await self._call("GET", f"/jobs/{quote(job_id, safe='')}/result")
            if status == 200:
                break
            await asyncio.sleep(pause)
            pause = min(_LONGEST_POLL_SECONDS, 1.5 * pause)
        pictures = body.get("data", [])
        if len(pictures) != 1 or "b64_json" not in pictures[0]:
            raise InvalidRequestError(f"The job {job_id!r} was not stored by `submit`; read its result over HTTP")
        return Result(base64.b64decode(pictures[0]["b64_json"]), pictures[0]["info"])

    async def list_all(self, state: str | None) -> list[dict[str, Any]]:
        jobs: list[dict[str, Any]] = []
        page: dict[str, Any] = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            query = {"state": state or "", "limit": 1000, "after": page["last_id"]}
            _, page = await self._call("GET", "/jobs", params=query)
            jobs += page["data"]
        return jobs

    async def delete(self, job_id: str) -> None:
        await self._call("DELETE", f"/jobs/{quote(job_id, safe='')}")

    async def close(self) -> None:
        await self._session.close()

    async def _call(self, method: str, path: str, **options: Any) -> tuple[int, Any]:
        """Returns the status and the JSON of a success. Every call here is safe to repeat."""
        give_up_at = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return await self._call_once(method, path, **options)
            except (ServerConnectionError, UnavailableError) as error:
                is_temporary = self._has_answered and not isinstance(error, NoAnswerInTimeError)
                if isinstance(error, UnavailableError):
                    is_temporary = error.retry_after is not None
                if not is_temporary or time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(1)

    async def _call_once(self, method: str, path: str, **options: Any) -> tuple[int, Any]:
        try:
            async with self._session.request(method, self._base_url + path, **options) as response:
                content = await response.read()
        except asyncio.TimeoutError as error:
            raise NoAnswerInTimeError(f"{self._address.url} did not answer in time") from error
        except (OSError, aiohttp.ClientError) as error:
            raise ServerConnectionError(
                f"No answer from {self._address.url}; check that the server is running"
            ) from error
        try:
            body = json.loads(content)
        except ValueError:
            raise ServerConnectionError(f"{self._address.url} answered {response.status}, and not with JSON") from None
        if response.status >= 400:
            raise self._as_error(response, body)
        self._has_answered = True
        return response.status, body

    def _as_error(self, response: aiohttp.ClientResponse, body: Any) -> SdtritonError:
        error = body.get("error") if isinstance(body, dict) else None
        if not isinstance(error, dict) or error.get("code") == "unknown_route":
            return self._not_a_gateway_error()
        message, code = error["message"], error["code"]
        if code in _ERROR_CLASSES:
            return _ERROR_CLASSES[code](message)
        if response.status in (401, 403) or code == "insufficient_quota":
            return AccessDeniedError(message)
        if "retry-after" in response.headers:
            reason = Reason.OVERLOADED if code == "server_full" else Reason.RESTARTING
            return UnavailableError(message, reason, RESTART_SECONDS)
        if code in _REASONS:
            return UnavailableError(message, _REASONS[code])
        if response.status < 500:
            return InvalidRequestError(message)
        return ServerError(message)

    def _not_a_gateway_error(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"Stored jobs need a gateway, and {self._address.url} is not one; that of `ops serve` is on port 8080"
        )


def _as_form(pipeline: str, tensors: Tensors) -> aiohttp.MultipartWriter:
    """A form carries a photo as it is, where JSON would make it a third larger."""
    values = {name: tensor[0, 0] for name, tensor in tensors.items() if name != "output_encoding"}
    form = aiohttp.MultipartWriter("form-data")
    for name, value in {"model": pipeline, "response_format": "b64_json", **values}.items():
        part = form.append(value if isinstance(value, bytes) else str(value).encode())
        file_name = {"filename": name} if name in FIELDS and FIELDS[name].kind == "image" else {}
        part.set_content_disposition("form-data", name=name, **file_name)  # type: ignore[arg-type]
    return form
