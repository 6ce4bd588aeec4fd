"""The interface that each model architecture implements, in a file of its own.

A manifest holds one, and stages that never load torch read it. So torch is imported only inside methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from typing_extensions import TypedDict

from ..loras.layout import LoraLayout, StoredLoraLayout
from ..spec.profiles import Shape
from ..text.prompt_format import PromptFormat

if TYPE_CHECKING:
    from torch import Tensor

    from ..engines import Tensors
    from ..engines.device import Device
    from ..request.job import Job
    from ..request.params import GenerationParams
    from .modules import GraphModule

# Width and height, in pixels.
Size = tuple[int, int]
Shapes = dict[str, tuple[int, ...]]

# Denoiser types, by what each takes beside the latents: nothing; a mask and the masked image; or an image to edit.
PLAIN, INPAINTING, INSTRUCT = "plain", "inpainting", "instruct"
VAE_GRAPHS = ("vae_encoder", "vae_decoder")


@dataclass(frozen=True)
class SafetyCheckerConfig:
    """How an image is preprocessed for the safety checker, and how many scores that gives."""

    short_side: int
    crop_side: int
    # Each channel is normalised with these.
    mean: list[float]
    std: list[float]
    special_concepts: int = 3
    concepts: int = 17


class StoredSafetyChecker(TypedDict):
    """The keys of SafetyCheckerConfig in `manifest.json`."""

    short_side: int
    crop_side: int
    mean: list[float]
    spread: list[float]
    special_concepts: int
    concepts: int


class StoredArchitecture(TypedDict):
    """The keys that every architecture has in `manifest.json`. Users have these files, so never rename one."""

    native_width: int
    native_height: int
    latent_channels: int
    vae_scale: int
    vae_scaling_factor: float
    vae_channels: int
    has_tiny_vae: bool
    task: str
    has_controlnet: bool
    screen: StoredSafetyChecker | None
    loras: StoredLoraLayout | None


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """One model's dimensions, with the methods that say which graphs it has and how to feed them.

    A graph is a network that an engine runs: the text encoder, a denoiser, one half of the VAE, or the safety checker.
    """

    # Its name in a manifest, such as `sd`.
    kind: ClassVar[str]
    # Its keys there: StoredArchitecture, with one more for each field that it adds.
    stored_schema: ClassVar[type]
    # Maps each full denoiser graph that it can have to the cheaper one that `cache_interval` runs in its place.
    cached_variant_of: ClassVar[dict[str, str]]
    # The graphs that are never compiled, whatever the engine.
    torch_only_graphs: ClassVar[tuple[str, ...]] = ()
    # The graphs that a GPU runs in bf16 where the others are in fp16, since their values are known to outgrow fp16.
    bf16_graphs: ClassVar[tuple[str, ...]] = ()
    # Whether it was trained by flow matching, and not to predict noise. The two have different schedulers.
    is_flow_matching: ClassVar[bool] = False
    # Whether a denoiser's kernels are so short that launching them holds a GPU up.
    gains_from_cuda_graphs: ClassVar[bool] = True
    # Whether a prompt's words can be given weights.
    takes_emphasis: ClassVar[bool] = True
    # Whether an input that it can't use is an error, and not just a warning.
    rejects_unusable_inputs: ClassVar[bool] = False
    # How many photos the denoiser can look at while it draws. The init image is the first.
    max_references: ClassVar[int] = 0
    # Each latent position packs this many of the VAE's own positions along each side.
    vae_patch_size: ClassVar[int] = 1
    # The most chunks of prompts in one call to the text encoder.
    text_batch_size: ClassVar[int] = 32

    # The size that it was trained at.
    native_width: int
    native_height: int
    latent_channels: int
    # Image pixels for each latent position, along each side. It is 8 for SD.
    vae_scale: int
    vae_scaling_factor: float
    # The channels of the VAE's widest layer at full resolution, which decide its memory.
    vae_channels: int
    # A tiny autoencoder gives an image's latents, where a full one gives their mean and variance.
    has_tiny_vae: bool
    denoiser_type: str = PLAIN
    has_controlnet: bool = False
    safety_checker: SafetyCheckerConfig | None = None
    # None unless it takes LoRAs per request.
    loras: LoraLayout | None = None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Architecture":
        """Makes one from the keys of `stored_schema`."""
        fields = dict(stored)
        fields["denoiser_type"] = fields.pop("task")
        if screen := fields.pop("screen"):
            screen["std"] = screen.pop("spread")
            fields["safety_checker"] = SafetyCheckerConfig(**screen)
        if fields["loras"]:
            fields["loras"] = LoraLayout(**fields["loras"])
        return cls(**fields)

    def to_stored(self) -> dict[str, Any]:
        """The inverse of `from_stored`."""
        stored = asdict(self)
        stored["task"] = stored.pop("denoiser_type")
        stored["screen"] = stored.pop("safety_checker")
        if stored["screen"]:
            stored["screen"]["spread"] = stored["screen"].pop("std")
        return stored

    @property
    def graphs(self) -> tuple[str, ...]:
        graphs = ("text_encoder", *self.denoisers, *VAE_GRAPHS)
        if self.safety_checker:
            return (*graphs, "safety_checker")
        return graphs

    @property
    def most_text_chunks(self) -> int | None:
        """The most chunks that the model can read of one prompt, if it has a limit."""
        return None

    @property
    def longest_side(self) -> int | None:
        """The longest side in pixels that the model has positions for, if it has a limit."""
        return None

    @property
    def vae_gives_distribution(self) -> bool:
        """Whether the VAE's encoder gives a mean and a variance to sample from, and not the latents themselves."""
        return not self.has_tiny_vae

    @property
    def side_multiple(self) -> int:
        """The graphs work at sides that are a multiple of this many pixels."""
        return self.vae_scale

    def padded(self, size: Size) -> Size:
        """Rounds a size up to one that the graphs can work at."""
        width, height = (side + -side % self.side_multiple for side in size)
        return width, height

    @property
    def has_built_in_guidance(self) -> bool:
        """Whether the denoiser was distilled to guide itself, and so makes no second pass for a negative prompt."""
        return False

    @property
    def takes_guidance_scale(self) -> bool:
        return True

    @property
    def spreads_steps_over_strength(self) -> bool:
        """Whether image-to-image runs all the steps, closer together, where other models skip the first."""
        return False

    @property
    def cfg_batch_size(self) -> int:
        """The batch size of one image's step with classifier-free guidance."""
        if self.has_built_in_guidance:
            return 1
        return 3 if self.denoiser_type == INSTRUCT else 2

    def is_cached(self, denoiser: str) -> bool:
        """Whether this denoiser is a cached variant, which takes a full one's deep features from an earlier step."""
        return denoiser not in self.cached_variant_of

    def gets_cuda_graphs(self, graph: str) -> bool:
        """Only a denoiser is called again and again at one shape."""
        return self.gains_from_cuda_graphs and graph in self.denoisers

    def lora_inputs(self, graph: str) -> list[str]:
        """Returns the names of the graph's inputs that hold LoRAs' factors."""
        if not self.loras:
            return []
        return self.loras.inputs_of(self.components_of(graph))

    def guide(self, negative: "Tensor", positive: "Tensor", scale: float) -> "Tensor":
        """Applies classifier-free guidance to the predictions for the negative prompt and for the prompt."""
        # As diffusers writes it. `lerp` rounds the last bit differently, which an fp16 denoiser makes visible.
        return negative + scale * (positive - negative)

    def schedule_options(self, params: "GenerationParams", scheduler_config: dict[str, Any]) -> dict[str, Any]:
        """Returns what the scheduler's `set_timesteps` takes for this image, besides the number of steps."""
        if params.runs_all_steps:
            return {"strength": params.strength}
        return {}

    def chunks_to_batch_by(self, job: "Job") -> int:
        """Images share a denoiser call only if this is the same for them."""
        return job.text_chunks

    def reference_inputs(self, references: Sequence["Tensor"], batch_size: int, device: "Device") -> "Tensors":
        """Returns the denoiser's inputs that hold the reference photos, from their latents."""
        return {}

    def step_inputs(self, sample: "Tensor", timestep: float) -> "Tensors":
        """Returns the denoiser's inputs that change from step to step."""
        return {"sample": sample, "timestep": sample.new_full((len(sample), 1), timestep)}

    def to_cfg_batch(self, by_prompt: "Tensor", params: "GenerationParams") -> "Tensor":
        """Builds the CFG batch from a tensor by prompt: the prompt's entry comes last, and the negative's before it."""
        import torch

        return torch.cat([by_prompt[:1]] * (params.cfg_batch_size - 1) + [by_prompt[-1:]])

    def to_latents(self, encoded: "Tensor") -> "Tensor":
        """Rescales the VAE's latents for the denoiser. A model whose VAE has a shift overrides this and the next."""
        return encoded * self.vae_scaling_factor

    def from_latents(self, latents: "Tensor") -> "Tensor":
        return latents / self.vae_scaling_factor

    @property
    @abstractmethod
    def denoisers(self) -> tuple[str, ...]:
        """The graphs that a step may call. The first is the one that a plain request uses."""

    @property
    @abstractmethod
    def prompt_formats(self) -> Sequence[PromptFormat]:
        """How each text encoder takes a chunk of a prompt. The text encoder's graph takes them side by side."""

    @abstractmethod
    def denoiser_working_values(self, shape: Shape) -> float:
        """Estimates how many values a denoiser holds on a CPU at the peak of one call."""

    @abstractmethod
    def denoiser_for(self, params: "GenerationParams") -> str:
        """Returns the graph that runs this image's full steps, as opposed to its cached ones."""

    @abstractmethod
    def text_shape(self) -> tuple[int, ...]:
        """Returns the shape of the text encoder's output for one chunk of a prompt."""

    @abstractmethod
    def denoiser_input_shapes(self, graph: str, shape: Shape) -> Shapes:
        """Returns a denoiser's input shapes, in the graph's own order. A cached denoiser also takes `features`."""

    @abstractmethod
    def denoiser_output_shapes(self, graph: str, shape: Shape) -> Shapes:
        """Returns a denoiser's output shapes: `output`, and for a full denoiser, `features`."""

    @abstractmethod
    def denoiser_shape(self, inputs: "Tensors") -> Shape:
        """The inverse of `denoiser_input_shapes`."""

    @abstractmethod
    def conditioning(self, job: "Job", encoded: "Tensor", device: "Device") -> "Tensors":
        """Returns the denoiser's inputs that are the same at each step.

        `encoded` is the text encoder's output for each chunk of the prompts. Each input holds the image's whole CFG
        batch, with the prompt's entry last.
        """

    @abstractmethod
    def components_of(self, graph: str) -> tuple[str, ...]:
        """Returns the PyTorch models that a graph is made of, by their names in diffusers."""

    @abstractmethod
    def lora_input_for(self, component: str, layer: str) -> str | None:
        """Returns the input that holds a layer's LoRA factors, or None if no LoRA is for that component.

        Layers that most LoRAs leave alone get an input of their own, so that those LoRAs don't pay for them.
        """

    @abstractmethod
    def component_class(self, component: str, config: dict[str, Any]) -> Any:
        """Returns the class of diffusers or transformers that loads a component."""

    @abstractmethod
    def make_module(self, graph: str, components: dict[str, Any]) -> "GraphModule":
        """Builds a graph as a PyTorch module, for the PyTorch engine to run and for export to trace."""
