"""What clients are told of a pipeline: `ops status`, `/v1/models` and the web page all show this."""

from dataclasses import asdict

from ..client.schemas import PipelineDescription
from ..pipeline.engines import ONNXRUNTIME, TENSORRT
from ..pipeline.request.task_rules import required_inputs, supported_inputs
from ..pipeline.sampling.schedulers import usable_schedulers
from ..pipeline.spec.manifest import Manifest
from .manifest_schema import StoredDefaults


def describe_for_clients(manifest: Manifest, runs_on: str) -> PipelineDescription:
    """`runs_on` is the target that serves it, which with `--allow-cpu` is not the one that it was exported for."""
    architecture, limits = manifest.architecture, manifest.limits
    engines = {graph: record.engine for graph, record in manifest.graphs.items()}
    if runs_on != manifest.target:
        engines |= {graph: ONNXRUNTIME for graph, engine in engines.items() if engine == TENSORRT}
    return PipelineDescription(
        version=manifest.version,
        source=manifest.source,
        family=manifest.family,
        vae=manifest.vae,
        adapters=manifest.adapters,
        hooks=[hook for hook in ("before", "after") if manifest.has_hook(hook)],
        inputs=supported_inputs(manifest),
        schedulers=usable_schedulers(manifest),
        lora_rank=architecture.loras.max_rank if architecture.loras else 0,
        required_inputs=required_inputs(manifest),
        takes_control_image=architecture.has_controlnet,
        safety_checker=bool(architecture.safety_checker),
        target=manifest.target,
        runs_on=runs_on,
        engine=engines[architecture.denoisers[0]],
        engines=engines,
        fallbacks={graph: each.fallback_reason for graph, each in manifest.graphs.items() if each.fallback_reason},
        precision=manifest.precision,
        native_size=[architecture.native_width, architecture.native_height],
        max_size=[limits.max_width, limits.max_height],
        max_batch=limits.max_batch,
        vae_tile=limits.vae_tile,
        default_scheduler_class=manifest.scheduler_class,
        defaults=StoredDefaults(**asdict(manifest.defaults)).model_dump(),
    )
