"""The client for asyncio programs. The blocking client and the gateway are both built on it."""

from __future__ import annotations

import asyncio
import base64
import json
import math
import numbers
import random
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from .address import DEFAULT_URL, Address
from .encoding import encode_inputs, encode_text
from .errors import (
    InvalidRequestError,
    PipelineNotFoundError,
    SdtritonError,
    ServerConnectionError,
    UnavailableError,
    deadline_passed_error,
)
from .fields import DEFAULT_NAME, DESCRIPTION_PARAMETER, NAME_PATTERN, Settings, Values
from .result import Preview, Result
from .streams import Outputs
from .transport import KEY_PATTERN, NoAnswerInTimeError, Parameters, Tensors, Transport

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .stored_jobs import StoredJobsApi

OnProgress = Callable[[dict[str, Any]], object]
OnPreview = Callable[[Preview], object]
# Takes an action of `<name>_jobs`.
_AskAboutJob = Callable[[str], Awaitable[dict[str, Any]]]

DEFAULT_RETRIES = 3
_DEFAULT_PREVIEWS = 10
PROGRESS_SECONDS = 0.25
_LONGEST_BACKOFF = 8
_CANCELLING_SECONDS = 3
# The server ends a request at its deadline, unless it has paused or hung.
_SECONDS_PAST_DEADLINE = 1


class AsyncClient:
    """Generates images with the pipeline `name` at `http://HOST:PORT` or `grpc://HOST:PORT`.

    `timeout` is in seconds for each attempt. By default a call waits as long as its image takes.
    `retries` is how often a request is sent again when the server asks for that.
    `api_key` is for a gateway that has a key.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        name: str = DEFAULT_NAME,
        *,
        timeout: float | None = None,
        retries: int = DEFAULT_RETRIES,
        api_key: str | None = None,
    ) -> None:
        if not NAME_PATTERN.fullmatch(name):
            raise InvalidRequestError(f"{name!r} is not a pipeline's name; names match {NAME_PATTERN.pattern}")
        if api_key and not KEY_PATTERN.fullmatch(api_key.strip()):
            raise InvalidRequestError("api_key must be ASCII with no spaces, since it travels in a header")
        self._address, self._api_key = Address.parse(url), api_key and api_key.strip()
        self._name = name
        self._timeout = timeout
        self._retries = retries
        self._transport: Transport | None = None
        self._stored_jobs_api: StoredJobsApi | None = None
        self._cancellations: set[asyncio.Future[None]] = set()

    async def generate(
        self,
        prompt: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        on_preview: OnPreview | None = None,
        **settings: Unpack[Settings],
    ) -> Result:
        """Makes one image. The keywords are the pipeline's inputs. If the call is abandoned, so is the job."""
        start = time.monotonic()
        encoding = settings.get("output_encoding") or "binary"
        job_id = settings.get("job_id") or uuid.uuid4().hex
        values: Values = {**settings, "prompt": prompt, "output_encoding": encoding, "job_id": job_id}
        if on_preview and values.get("previews") is None:
            values["previews"] = _DEFAULT_PREVIEWS
        # Reading or compressing a photo can take seconds, which other tasks should not wait for.
        tensors = await asyncio.to_thread(encode_inputs, values)
        due = start + _seconds_allowed(values.get("deadline"))
        outputs = await self._send_with_retries(tensors, job_id, due, on_progress, on_preview)
        file = outputs["image"][0, 0]
        if encoding == "base64":
            file = base64.b64decode(file)
        return Result(file, json.loads(outputs["info"][0, 0]))

    async def submit(
        self, prompt: str | None = None, *, idempotency_key: str | None = None, **settings: Unpack[Settings]
    ) -> str:
        """Stores a job for one image at a gateway, and returns its `job_id` once it would survive a crash."""
        tensors = await asyncio.to_thread(encode_inputs, {**settings, "prompt": prompt})
        return await self._stored_jobs().submit(self._name, tensors, idempotency_key)

    async def collect(self, job_id: str, wait: float | None = None) -> Result:
        """Waits for a stored job, and returns its image or raises its error.

        After `wait` seconds it raises TimeoutError. However the call ends, the job goes on.
        """
        try:
            return await asyncio.wait_for(self._stored_jobs().collect(job_id), wait)
        except asyncio.TimeoutError:
            raise TimeoutError(f"The job {job_id!r} did not end within {wait} s") from None

    async def jobs(self, state: str | None = None) -> list[dict[str, Any]]:
        """The key's stored jobs, the newest first. `state` is `unfinished`, or a state that jobs end in."""
        return await self._stored_jobs().list_all(state)

    async def delete(self, job_id: str) -> None:
        """Deletes a stored job and its image."""
        await self._stored_jobs().delete(job_id)

    async def progress(self, job_id: str) -> dict[str, Any]:
        """The job's `state`, and while it lasts its `position`, `step`, `steps` and `seconds_left`."""
        return await self.ask_jobs("progress", job_id)

    async def cancel(self, job_id: str) -> bool:
        """Cancels a job. Returns False if it had already ended otherwise, or the server doesn't know it."""
        return (await self.ask_jobs("cancel", job_id))["state"] == "cancelled"

    async def load(self) -> dict[str, Any]:
        """This pipeline's `load`, as in `status`."""
        return await self.ask_jobs("load")

    async def status(self) -> dict[str, Any]:
        """Whether the server is ready, and each pipeline's source, defaults, limits and load."""
        transport = self._connect()
        version = (await transport.server_metadata())["version"]
        ready = await transport.is_ready()
        pipelines = {}
        for name, description in (await self._pipelines()).items():
            # It may have been unloaded since it was listed.
            with suppress(PipelineNotFoundError):
                pipelines[name] = {**description, "load": await self.ask_jobs("load", name=name)}
        is_open = any(not pipeline["load"]["closed"] for pipeline in pipelines.values())
        return {"triton_version": version, "ready": ready and (is_open or not pipelines), "pipelines": pipelines}

    async def close(self) -> None:
        await asyncio.gather(*self._cancellations, return_exceptions=True)
        transport, self._transport = self._transport, None
        if transport:
            await transport.close()
        api, self._stored_jobs_api = self._stored_jobs_api, None
        if api:
            await api.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _connect(self) -> Transport:
        if self._transport is None:
            self._transport = Transport(self._address, self._timeout, self._api_key)
        return self._transport

    def _stored_jobs(self) -> StoredJobsApi:
        if self._stored_jobs_api is None:
            # It needs aiohttp, which takes a while to import.
            from .stored_jobs import StoredJobsApi

            self._stored_jobs_api = StoredJobsApi(self._address, self._timeout, self._api_key)
        return self._stored_jobs_api

    async def send(
        self,
        tensors: Tensors,
        job_id: str,
        due: float = math.inf,
        on_progress: OnProgress | None = None,
        parameters: Parameters | None = None,
        progress_seconds: float = PROGRESS_SECONDS,
        on_preview: OnPreview | None = None,
    ) -> Tensors:
        """Sends encoded inputs once, with no retry, and returns the outputs. The gateway uses this too.

        `tensors` must hold `job_id`. `due` is the request's deadline on the monotonic clock.
        """
        if on_preview:
            is_binary = "output_encoding" in tensors and tensors["output_encoding"].item() == b"binary"
            on_response = partial(_pass_on, on_progress=on_progress, on_preview=on_preview, is_binary=is_binary)
            call = asyncio.ensure_future(
                self._connect().stream(f"{self._name}_stream", tensors, parameters, on_response)
            )
            # The stream has the progress too, so there is nothing to poll.
            on_progress = None
        else:
            call = asyncio.ensure_future(self._connect().infer(self._name, tensors, parameters))
        # The parameters say whose job it is.
        ask = partial(self.ask_jobs, job_id=job_id, parameters=parameters)
        timeout = None
        if due < math.inf:
            timeout = max(0, due - time.monotonic()) + _SECONDS_PAST_DEADLINE
        try:
            try:
                return await asyncio.wait_for(self._follow(call, ask, on_progress, progress_seconds), timeout)
            except asyncio.TimeoutError:
                raise deadline_passed_error() from None
        except PipelineNotFoundError as error:
            raise await self._not_found_error() from error
        except BaseException as error:
            if not call.done() or call.cancelled() or isinstance(error, NoAnswerInTimeError):
                # A task of its own, which `close` waits for, since the caller may be cancelled again and again.
                cancelling = asyncio.ensure_future(self._cancel_abandoned(call, ask))
                self._cancellations.add(cancelling)
                cancelling.add_done_callback(self._cancellations.discard)
            raise

    async def _send_with_retries(
        self, tensors: Tensors, job_id: str, due: float, on_progress: OnProgress | None, on_preview: OnPreview | None
    ) -> Tensors:
        retries = 0
        while True:
            try:
                return await self.send(tensors, job_id, due, on_progress, on_preview=on_preview)
            except (UnavailableError, ServerConnectionError) as error:
                wait = _seconds_before_retry(error, retries)
                if wait is None or retries >= self._retries or time.monotonic() + wait >= due:
                    raise
            if on_progress:
                on_progress({"job_id": job_id, "state": "refused", "retry_after": round(wait, 2)})
            await asyncio.sleep(wait)
            retries += 1
            if due < math.inf:
                # The server counts a deadline from when the request reaches it.
                tensors = tensors | encode_inputs({"deadline": max(0, due - time.monotonic())})

    async def _follow(
        self, call: asyncio.Future[Tensors], ask: _AskAboutJob, on_progress: OnProgress | None, interval: float
    ) -> Tensors:
        """Polls the job's progress until the call ends. Cancelling this leaves the call itself running."""
        while on_progress:
            done, _ = await asyncio.wait([call], timeout=interval)
            if done:
                break
            progress = {}
            with suppress(SdtritonError):
                progress = await ask("progress")
            if "step" in progress:
                on_progress(progress)
        return await asyncio.shield(call)

    async def _cancel_abandoned(self, call: asyncio.Future[Tensors], ask: _AskAboutJob) -> None:
        """Cancels a job by its id, since Triton lets a job run on when its caller hangs up."""

        async def cancel_once_known() -> None:
            # The request may still be on its way to the server.
            while (await ask("cancel"))["state"] != "cancelled" and not call.done():
                await asyncio.sleep(0.02)

        with suppress(SdtritonError, asyncio.TimeoutError):
            await asyncio.wait_for(cancel_once_known(), min(_CANCELLING_SECONDS, self._timeout or _CANCELLING_SECONDS))
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)

    async def ask_jobs(
        self, action: str, job_id: str | None = None, parameters: Parameters | None = None, name: str | None = None
    ) -> dict[str, Any]:
        """Calls `<name>_jobs`, by default this pipeline's, and returns its JSON. The gateway uses this too."""
        tensors = {**encode_inputs({"job_id": job_id}), "action": encode_text(action)}
        try:
            outputs = await self._connect().infer(f"{name or self._name}_jobs", tensors, parameters)
            return json.loads(outputs["info"][0, 0])
        except PipelineNotFoundError as error:
            raise await self._not_found_error() from error

    async def _not_found_error(self) -> PipelineNotFoundError:
        served = ", ".join(await self._pipelines()) or "none"
        return PipelineNotFoundError(f"The server has no pipeline named {self._name!r}; it has: {served}")

    async def _pipelines(self) -> dict[str, Any]:
        """Returns the description of each pipeline that the server has, by name."""
        transport = self._connect()
        pipelines = {}
        # From the statistics, since `ops serve` closes the repository's API.
        models = {model["name"] for model in (await transport.statistics()).get("model_stats", [])}
        for model in sorted(filter(NAME_PATTERN.fullmatch, models)):
            with suppress(PipelineNotFoundError):
                if description := (await transport.config(model)).get("parameters", {}).get(DESCRIPTION_PARAMETER):
                    pipelines[model] = json.loads(description["string_value"])
        return pipelines


def _pass_on(outputs: Outputs, on_progress: OnProgress | None, on_preview: OnPreview, is_binary: bool) -> None:
    """Gives one of a stream's responses to its callback."""
    progress = json.loads(outputs["progress"])
    if file := outputs.get("preview"):
        on_preview(Preview(file if is_binary else base64.b64decode(file), progress["step"], progress["steps"]))
    elif on_progress:
        on_progress(progress)


def _seconds_allowed(deadline: object) -> float:
    """A request's deadline in seconds. It is infinite if none is given; a wrong one is the server's to reject."""
    if isinstance(deadline, numbers.Real) and float(deadline) >= 0:
        return float(deadline)
    return math.inf


def _seconds_before_retry(error: SdtritonError, retries: int) -> float | None:
    """How long to wait before sending a failed request again, or None if it should not be sent again."""
    if isinstance(error, UnavailableError):
        if error.retry_after is None:
            return None
        least = error.retry_after
    elif retries and not isinstance(error, NoAnswerInTimeError):
        # The server asked for this retry, and may be in the middle of its restart.
        least = 0
    else:
        return None
    backoff = min(_LONGEST_BACKOFF, 2 ** min(retries, 10))
    # With jitter, so that callers who were rejected together don't all come back together.
    return max(least, backoff) * random.uniform(1, 1.25)
