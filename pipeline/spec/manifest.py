"""The manifest is the one description of an exported pipeline. Export writes it, and everything else reads it.

`model_repository/manifest_file.py` stores it as JSON.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..models import GRAPHS
from ..models.architecture import Architecture
from .profiles import Profile

# What `--model` and a manifest's `source` call the models that come with sdtriton.
DEMO_MODELS = ("demo", "demo-transformer")
STAGES = ("prepare", "denoise", "finish")
# The public models beside the ensemble.
API_MODELS = ("jobs", "stream")
# A tile of the VAE is a multiple of this, so that a quarter of it is whole latents.
TILE_STEP = 32
# Parameters in the stages' Triton configs. The first is in a GPU's pipeline for stock Triton. `ops serve` sets the
# second instead, to the workers' devices, and the workers then hold the graphs themselves.
ON_GPU_PARAMETER, DEVICES_PARAMETER = "on_gpu", "devices"
# Within a graph's model. A folder, since weights past 2 GB must lie beside the graph.
GRAPH_FOLDER = Path("1/model.onnx")
GRAPH_FILE = GRAPH_FOLDER / "model.onnx"
# Where model.onnx is written for TensorRT: the same graph and weights, with ONNX Runtime's fused attention.
FUSED_GRAPH_FILE = GRAPH_FOLDER / "model.onnx.fused"
# Beside a graph in bf16, which ONNX Runtime can't run on a CPU: the same graph and weights, computed in fp32.
CPU_GRAPH_FILE = GRAPH_FOLDER / "model.onnx.cpu"
# Beside an int8 UNet for a GPU: the one that it was made from, for the build to time it against.
FLOAT_GRAPH_FILE = GRAPH_FOLDER / "model.onnx.float"
PLAN_FILE = Path("1/model.plan")
# Within the model of the `prepare` stage: one for each text encoder.
TOKENIZER_FILES = (Path("1/tokenizer.json"), Path("1/tokenizer_2.json"), Path("1/tokenizer_3.json"))
# Beside them: the copy of the user's hooks.
HOOKS_FILE = Path("1/hooks.py")
# Within the model of the `denoise` stage: a folder for each component, as diffusers and transformers save one.
WEIGHTS_FOLDER = Path("1/weights")
# Beside those: the weights of the preview decoder.
PREVIEW_DECODER_FILE = Path("1/preview_decoder/model.safetensors")
# Within the repository: all that is not one of a pipeline's current models. No export replaces it.
DATA_FOLDER = Path(".sdtriton")
# A folder for each pipeline, with the LoRAs that requests may name.
LORAS_FOLDER = DATA_FOLDER / "loras"
# Where a gateway keeps its jobs and keys by default.
STATE_FOLDER = DATA_FOLDER / "state"


@dataclass(frozen=True)
class Defaults:
    """The values of the inputs that a request leaves out."""

    steps: int = 30
    guidance_scale: float = 7.5
    strength: float = 0.8
    strength_with_mask: float = 1.0
    scheduler: str = "default"
    guidance_cutoff: float = 1.0
    cache_interval: int = 1
    image_guidance_scale: float = 1.5
    control_scale: float = 1.0
    # With None, a request must have a prompt.
    prompt: str | None = None
    negative_prompt: str = ""
    hires: int = 0


@dataclass(frozen=True)
class Limits:
    """The largest requests that a pipeline takes. `max_width` x `max_height` bounds the area, in either orientation."""

    max_width: int
    max_height: int
    # In images, each of which may be a CFG batch of its own.
    max_batch: int
    # An image with a longer side than this goes through the VAE in tiles.
    vae_tile: int | None = None
    # The model's own limit on a side, if it has one.
    longest_side: int | None = None

    @property
    def max_area(self) -> int:
        return self.max_width * self.max_height

    @property
    def max_side(self) -> int:
        twice = 2 * max(self.max_width, self.max_height)
        return min(twice, self.longest_side or twice)

    @property
    def max_call_area(self) -> int:
        """The most pixels in one call on a CPU, so that a batch needs no more memory than one large image."""
        return max(self.max_area, 1024 * 1024)

    @property
    def max_vae_area(self) -> int:
        """The most pixels in one call to the VAE: a whole image, or a tile."""
        return min(self.max_area, (self.vae_tile or self.max_side) ** 2)


@dataclass(frozen=True)
class GraphRecord:
    """One exported graph: its files, and what runs it."""

    # A checksum of all that the graph was made from. While it is unchanged, export reuses the graph.
    fingerprint: str
    # Its error against PyTorch, as a share of the output's largest value. For int8: the RMS error against floats.
    error: float
    # The `size` and `sha256` of each file in the graph's folder. One that was never compiled has no folder.
    files: dict[str, dict[str, Any]]
    # It differs from the pipeline's if the model would overflow in that, or if that applies only to the UNet.
    precision: str
    engine: str
    # Why PyTorch runs a graph that was meant for another engine.
    fallback_reason: str | None = None
    # After a failed build: a checksum of the graph, profiles, TensorRT and GPU. The same build is not tried again.
    failed_build: str | None = None


@dataclass(frozen=True)
class WeightsRecord:
    """A component's PyTorch weights, with the adapters fused in."""

    fingerprint: str
    precision: str
    # The `size` and `sha256` of each file in its folder.
    files: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class MemoryRecord:
    """The memory that the memory plan expects the pipeline to take when it is served."""

    # On each GPU.
    gpu_bytes: int
    host_bytes: int
    # The rest lets `ops build` make the memory plan again: the budget, and how much of it this pipeline could use.
    budget_bytes: int = 0
    room_bytes: int = 0
    # The engine that it was exported for, and those of export's flags that the memory plan must keep to.
    engine: str = ""
    flags: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PlanRecord:
    """A graph's TensorRT plan: the file that an engine is built into."""

    # A checksum of the graph and the profiles that it was built from.
    fingerprint: str
    tensorrt: str
    gpu: str
    size: int
    sha256: str
    # The GPU memory that each profile needs besides the weights.
    scratch_sizes: list[int]
    # Its RMS error against the graph on the CPU, as a share of the output's RMS.
    error: float


@dataclass(frozen=True)
class HooksRecord:
    """The user's hooks, and their limits."""

    # For people: the name of the file that `--hooks` named.
    file: str
    # Which of `before` and `after` it defines.
    functions: list[str]
    # The seconds that one call may take.
    timeout: float
    # The most processes that run each function.
    processes: int


@dataclass(frozen=True)
class Manifest:
    """All that serving needs to know of a pipeline."""

    name: str
    source: str
    # For people, such as `SDXL Turbo`.
    family: str
    target: str
    precision: str
    architecture: Architecture
    defaults: Defaults
    # The defaults as exported, before `ops tune --apply` changed any.
    untuned_defaults: Defaults
    limits: Limits
    scheduler_class: str
    # Only the keys that the source sets: each scheduler class has its own defaults for the rest.
    scheduler_config: dict[str, Any]
    # What diffusers' pipeline forces on the model's own scheduler.
    scheduler_corrections: dict[str, Any]
    graphs: dict[str, GraphRecord]
    versions: dict[str, str]
    # The denoiser's engine. On a CPU, each graph has the one that ran it fastest.
    engine: str
    # What `--vae` named.
    vae: str | None = None
    # For people: the LoRAs, embeddings, ControlNet and clip skip.
    adapters: list[str] = field(default_factory=list)
    # By graph. A CPU's graphs take any shape, and have none.
    profiles: dict[str, list[Profile]] = field(default_factory=dict)
    # The TensorRT plans that have been built, by graph.
    plans: dict[str, PlanRecord] = field(default_factory=dict)
    # PyTorch weights by component, if the PyTorch engine may be needed.
    weights: dict[str, WeightsRecord] = field(default_factory=dict)
    # The graphs that PyTorch runs at the shapes that none of their profiles takes.
    torch_past_profiles: list[str] = field(default_factory=list)
    # The graphs whose blocks PyTorch holds with 8-bit weights, and those whose weights it keeps off the GPU.
    quantized: list[str] = field(default_factory=list)
    offloaded: list[str] = field(default_factory=list)
    # Format 1 had no memory plan.
    memory: MemoryRecord | None = None
    # Counts the exports under this name, from 1.
    version: int = 1
    hooks: HooksRecord | None = None
    # Format 1 had none.
    preview_decoder: WeightsRecord | None = None

    @property
    def compiled_graphs(self) -> tuple[str, ...]:
        """The graphs that have ONNX files, and so a model of their own in the repository."""
        return tuple(graph for graph, record in self.graphs.items() if record.files)

    @property
    def gpu_bytes(self) -> int:
        """The GPU memory that it takes. With no memory plan, that is at least its TensorRT plans and their scratch."""
        if self.memory:
            return self.memory.gpu_bytes
        plans = self.plans.values()
        return sum(plan.size for plan in plans) + max((max(plan.scratch_sizes) for plan in plans), default=0)

    @property
    def weight_file_bytes(self) -> int:
        """The size of the files that a CPU would serve it from."""
        on_torch = [graph for graph, record in self.graphs.items() if record.engine == "torch"]
        components = {component for graph in on_torch for component in self.architecture.components_of(graph)}
        folders = [record.files for graph, record in self.graphs.items() if graph not in on_torch]
        folders += [self.weights[component].files for component in components]
        return sum(file["size"] for files in folders for file in files.values())

    def has_hook(self, name: str) -> bool:
        return self.hooks is not None and name in self.hooks.functions

    def weights_folder(self, repository: Path, component: str) -> Path:
        return repository / model_name(self.name, "denoise") / WEIGHTS_FOLDER / component

    def preview_decoder_file(self, repository: Path) -> Path:
        return repository / model_name(self.name, "denoise") / PREVIEW_DECODER_FILE


def model_name(pipeline: str, part: str, reload_id: str = "") -> str:
    """Returns the name of one of a pipeline's Triton models, such as `sd_prepare`.

    A reload's stages have a `reload_id` at the end, since they run beside the old ones until those have no requests.
    """
    return "_".join(filter(None, [pipeline, part, reload_id]))


def worker_parts(count: int) -> list[str]:
    """Returns the workers' part names, one for each device. The ensemble calls the first, which forwards jobs."""
    return ["denoise", *(f"denoise-{number}" for number in range(1, count))]


def split_model_name(name: str) -> tuple[str, str, str]:
    """The inverse of `model_name`."""
    match = re.fullmatch(r"([^_]+)_(.+?)(?:_(\d+))?", name)
    assert match
    return match[1], match[2], match[3] or ""


def model_names(pipeline: str, graphs: tuple[str, ...] = GRAPHS) -> list[str]:
    """Every Triton model of a pipeline with these graphs, the ensemble last."""
    return [*(model_name(pipeline, part) for part in (*graphs, *STAGES, *API_MODELS)), pipeline]
