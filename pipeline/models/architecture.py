"""The shape of a pipeline's models, and which graphs they make."""

from dataclasses import dataclass

# Each whole UNet, and the graph of its two ends that `cache_interval` runs.
CACHED_UNETS = {"unet": "unet_cached", "unet_control": "unet_control_cached"}
UNETS = tuple(graph for pair in CACHED_UNETS.items() for graph in pair)
GRAPHS = ("text_encoder", *UNETS, "vae_encoder", "vae_decoder", "safety_checker")
# Those that every pipeline has.
COMMON_GRAPHS = ("text_encoder", "unet", "unet_cached", "vae_encoder", "vae_decoder")
# What a UNet takes beside the latents: nothing, a mask and the masked photo, or the photo that it is told to edit.
PLAIN, INPAINTING, INSTRUCT = "plain", "inpainting", "instruct"
# SDXL's height and width before cropping, the crop's corner, and the height and width that are wanted.
SIZE_CONDITIONS = 6


@dataclass(frozen=True)
class Screen:
    """How the safety checker takes a picture, and how many scores it gives."""

    short_side: int
    crop_side: int
    mean: list[float]
    spread: list[float]
    special_concepts: int = 3
    concepts: int = 17


@dataclass(frozen=True)
class Architecture:
    native_width: int
    native_height: int
    latent_channels: int
    vae_scale: int
    vae_scaling_factor: float
    # In the VAE's widest layer at the picture's own size.
    vae_channels: int
    # A tiny autoencoder gives a photo's latents, where a full one gives their mean and variance.
    has_tiny_vae: bool
    # In the UNet's deep features.
    feature_channels: int
    text_length: int
    # These two have an entry for each text encoder.
    text_widths: list[int]
    pad_tokens: list[int]
    start_token: int
    end_token: int
    task: str = PLAIN
    # Of SDXL's summary of a whole prompt, which comes with the picture's size.
    pooled_width: int = 0
    zeros_for_no_negative: bool = False
    # Of LCM's embedding of the guidance scale, which takes the place of a second row.
    guidance_width: int = 0
    has_controlnet: bool = False
    screen: Screen | None = None

    @property
    def graphs(self) -> tuple[str, ...]:
        wanted = {"unet_control": self.has_controlnet, "unet_control_cached": self.has_controlnet}
        return tuple(graph for graph in GRAPHS if {**wanted, "safety_checker": self.screen}.get(graph, True))

    @property
    def unets(self) -> tuple[str, ...]:
        return tuple(graph for graph in self.graphs if graph in UNETS)

    @property
    def text_width(self) -> int:
        return sum(self.text_widths)

    @property
    def unet_channels(self) -> int:
        latents = self.latent_channels
        return {PLAIN: latents, INPAINTING: 2 * latents + 1, INSTRUCT: 2 * latents}[self.task]

    @property
    def guided_rows(self) -> int:
        """Those of one picture in a call to the UNet, at most."""
        return 1 if self.guidance_width else 3 if self.task == INSTRUCT else 2

    @property
    def condition_widths(self) -> tuple[int, int, int]:
        """The parts of the UNet's `conditions`: the pooled text, the sizes, and the guidance's embedding."""
        return self.pooled_width, SIZE_CONDITIONS if self.pooled_width else 0, self.guidance_width
