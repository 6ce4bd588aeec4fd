"""The routes from which clients fill their menus. Samplers and LoRAs are those of the caller's model."""

from typing import Any

from fastapi import APIRouter, Request

from ...client.schemas import PipelineDescription
from ..keys.limits import visible_pipelines
from ..log.record import current_request
from ..loras import list_loras
from ..replicas.pool import ReplicaPool
from .callers import Callers, identify_caller
from .samplers import usable_samplers, usable_schedule_types

Items = list[dict[str, Any]]

_NO_MODEL = {"model_name": None, "model_path": None, "model_url": None, "scale": 4}
_FIXED_ANSWERS: dict[str, Any] = {
    # SillyTavern takes the first to be "None".
    "upscalers": [{"name": "None", **_NO_MODEL}, {"name": "Lanczos", **_NO_MODEL}],
    "latent-upscale-modes": [{"name": "Latent"}],
    "scripts": {"txt2img": [], "img2img": []},
    "cmd-flags": {},
    **{name: [] for name in ("sd-vae", "hypernetworks", "face-restorers", "realesrgan-models", "prompt-styles")},
    **{name: [] for name in ("script-info", "extensions")},
}


async def served_pipelines(pool: ReplicaPool) -> dict[str, PipelineDescription]:
    """Returns those that the request's key may use."""
    return visible_pipelines(current_request().key, await pool.pipelines())


def list_routes(pool: ReplicaPool, callers: Callers) -> APIRouter:
    router = APIRouter()

    async def callers_pipeline(request: Request) -> tuple[str, PipelineDescription]:
        served = await served_pipelines(pool)
        name = (await callers.options(identify_caller(request))).pipeline(served)
        return name, served[name]

    @router.get("/sd-models")
    async def models() -> Items:
        no_file = {"hash": None, "sha256": None, "config": None}
        return [
            {"title": name, "model_name": name, "filename": name, **no_file} for name in await served_pipelines(pool)
        ]

    @router.get("/samplers")
    async def samplers(request: Request) -> Items:
        _, description = await callers_pipeline(request)
        return [{"name": each.name, "aliases": each.aliases, "options": {}} for each in usable_samplers(description)]

    @router.get("/schedulers")
    async def schedulers(request: Request) -> Items:
        _, description = await callers_pipeline(request)
        unused = {"aliases": None, "default_rho": -1, "need_inner_model": False}
        return [{"name": label.lower(), "label": label, **unused} for label in usable_schedule_types(description)]

    @router.get("/loras")
    async def loras(request: Request) -> Items:
        pipeline, _ = await callers_pipeline(request)
        names = await list_loras(pool, current_request().key, pipeline)
        return [{"name": name, "alias": name, "path": name, "metadata": {}} for name in names]

    @router.get("/embeddings")
    async def embeddings(request: Request) -> dict[str, Any]:
        _, description = await callers_pipeline(request)
        words = [each.removeprefix("embedding ") for each in description["adapters"] if each.startswith("embedding ")]
        return {"loaded": {word: {} for word in words}, "skipped": {}}

    @router.post("/refresh-checkpoints")
    @router.post("/refresh-loras")
    @router.post("/refresh-vae")
    async def refresh() -> None:
        """There is nothing to do, since each list is read when it is asked for."""

    for name, answer in _FIXED_ANSWERS.items():
        _add_fixed_route(router, name, answer)
    return router


def _add_fixed_route(router: APIRouter, name: str, answer: Any) -> None:
    @router.get(f"/{name}")
    async def fixed() -> Any:
        return answer
