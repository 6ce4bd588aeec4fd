"""Searches for the best setup that fits. The functions are pure: the same model and memory give the same setup."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from ...pipeline.engines import TENSORRT, TORCH
from ...pipeline.models.architecture import VAE_GRAPHS, Architecture, Size
from ...pipeline.models.transformer import TRANSFORMERS
from ...pipeline.spec.cpu_memory import with_tile_that_fits
from ...pipeline.spec.manifest import Limits
from ...pipeline.spec.tile_sizes import small_tiles, usual_tiles
from ..settings import DEFAULT_MAX_BATCH
from .gpu import gpu_memory
from .host import cpu_weight_bytes
from .profiles import plan_profiles, usual_side
from .serving_setup import ServingSetup
from .sizes import ModelSizes

# The choices of the largest size, as multiples of the native side.
_SIZE_FACTORS = (2, 1.75, 1.5, 1.25, 1)
# The VAE's attention has a score for each pair of latent positions, and some TensorRT layers take at most 2^31 values.
_MOST_VAE_POSITIONS = 46_340


@dataclass(frozen=True)
class PlanConstraints:
    """What a setup must keep to. Where a limit is None, the search chooses it."""

    engine: str
    # The precision of each graph.
    precisions: dict[str, str]
    # Whether the user named the engine, so that no other may take its place to save memory.
    is_engine_fixed: bool = False
    max_size: Size | None = None
    max_batch: int | None = None
    vae_tile: int | None = None
    # The graphs that only PyTorch can run, whatever the memory.
    on_torch: frozenset[str] = field(default_factory=frozenset)
    # Those that PyTorch runs by design, and not because something failed.
    never_compiled: frozenset[str] = field(default_factory=frozenset)
    # Whether a transformer has 8-bit weights, whatever the memory.
    is_quantized: bool = False


def default_size(architecture: Architecture) -> Size:
    """Returns the `--max-size` that a pipeline gets when there is memory for it."""
    return _size_choices(architecture)[0]


def choose_gpu_setup(sizes: ModelSizes, constraints: PlanConstraints, available_bytes: int) -> ServingSetup:
    """Returns the best setup that fits in `available_bytes`. If none does, it returns the smallest."""
    needs = []
    for setup in _gpu_setups(sizes.architecture, constraints):
        need = gpu_memory(sizes, setup).total
        if need <= available_bytes:
            return setup
        needs.append((need, setup))
    return min(needs, key=lambda pair: pair[0])[1]


def choose_cpu_setup(sizes: ModelSizes, constraints: PlanConstraints, available_bytes: int) -> ServingSetup:
    """Returns the setup for a CPU, where only the VAE's tile size needs choosing.

    A CPU's graphs take any shape, and take memory only for the shape at hand.
    """
    architecture = sizes.architecture
    size = constraints.max_size or default_size(architecture)
    engines = dict.fromkeys(architecture.graphs, constraints.engine) | dict.fromkeys(constraints.never_compiled, TORCH)
    limits = Limits(*size, constraints.max_batch or DEFAULT_MAX_BATCH, constraints.vae_tile, architecture.longest_side)
    quantized = architecture.denoisers if constraints.is_quantized else ()
    setup = ServingSetup(limits, engines, constraints.precisions, profiles={}, quantized=quantized)
    if constraints.vae_tile:
        return setup
    return replace(
        setup, limits=with_tile_that_fits(architecture, limits, cpu_weight_bytes(sizes, setup), available_bytes)
    )


def _gpu_setups(architecture: Architecture, constraints: PlanConstraints) -> Iterator[ServingSetup]:
    """Yields every candidate setup, from the best down.

    To save memory it first gives up the untiled VAE, then the largest side that is batched, the batch size, a text
    encoder that stays on the GPU, the image size, and the engine. The first few only slow requests, while a smaller
    size rejects them. Tiles below the native size and 8-bit weights come last of all, since they change every image.
    """
    max_sizes = _size_choices(architecture)
    if constraints.max_size:
        max_sizes = [constraints.max_size]
    batches = [DEFAULT_MAX_BATCH, DEFAULT_MAX_BATCH // 2, 1]
    if constraints.max_batch:
        batches = [constraints.max_batch]
    native_side = max(architecture.native_width, architecture.native_height)
    batch_sides = (usual_side(architecture), (usual_side(architecture) + native_side) // 2, native_side)
    vae_sides = [usual_side(architecture)]
    # PyTorch takes the VAE at usual sizes only where no smaller tile may be chosen instead.
    if constraints.vae_tile:
        vae_sides.append(native_side)
    for quantized, small_tiles_only, engines, size, offloaded, batch, batch_side in product(
        _quantized_choices(architecture, constraints),
        (False, True),
        _engine_choices(architecture, constraints),
        max_sizes,
        dict.fromkeys([(), architecture.torch_only_graphs]),
        batches,
        batch_sides,
    ):
        if any(engines[graph] != TORCH for graph in quantized):
            continue
        for tile in _tile_choices(architecture, constraints, small_tiles_only):
            limits = Limits(size[0], size[1], batch, tile, architecture.longest_side)
            profiles = plan_profiles(
                architecture, limits, batch_side, denoiser_engine=engines[architecture.denoisers[0]]
            )
            whole = ServingSetup(limits, engines, constraints.precisions, profiles, (), quantized, offloaded)
            yield from _vae_choices(architecture, whole, batch_side, vae_sides)


def _quantized_choices(architecture: Architecture, constraints: PlanConstraints) -> list[tuple[str, ...]]:
    """Returns the choices of the graphs that have 8-bit weights, which only a transformer on PyTorch can."""
    if constraints.is_quantized:
        return [TRANSFORMERS]
    if architecture.denoisers == TRANSFORMERS and constraints.precisions[TRANSFORMERS[0]] != "fp32":
        return [(), TRANSFORMERS]
    return [()]


def _vae_choices(
    architecture: Architecture, whole: ServingSetup, batch_side: int, sides: list[int]
) -> Iterator[ServingSetup]:
    """Yields the setup with the VAE on TensorRT at every size, and then only up to each of these sides.

    PyTorch runs the VAE on anything larger.
    """
    on_tensorrt = tuple(graph for graph in VAE_GRAPHS if whole.engines[graph] == TENSORRT)
    if not on_tensorrt or _tensorrt_can_build_vae(architecture, whole):
        yield whole
    if not on_tensorrt:
        return
    for side in sides:
        narrow = plan_profiles(architecture, whole.limits, batch_side, side)
        profiles = whole.profiles | {graph: narrow[graph] for graph in on_tensorrt}
        setup = replace(whole, profiles=profiles, torch_past_profiles=on_tensorrt)
        if profiles != whole.profiles and _tensorrt_can_build_vae(architecture, setup):
            yield setup


def _tensorrt_can_build_vae(architecture: Architecture, setup: ServingSetup) -> bool:
    compiled = [graph for graph in VAE_GRAPHS if setup.engines[graph] == TENSORRT]
    largest = [profile.max_shape for graph in compiled for profile in setup.profiles[graph]]
    positions = max(shape.latent_height * shape.latent_width for shape in largest)
    positions *= architecture.vae_patch_size**2
    return architecture.has_tiny_vae or positions <= _MOST_VAE_POSITIONS


def _engine_choices(architecture: Architecture, constraints: PlanConstraints) -> list[dict[str, str]]:
    """Returns the choices of an engine for each graph: as requested, then with more and more on PyTorch.

    PyTorch can take less memory, since its denoisers share their weights and its attention is fused even in fp32.
    """
    moved: list[tuple[str, ...]] = [()]
    # PyTorch would run an int8 denoiser in floats.
    if not constraints.is_engine_fixed and "int8" not in constraints.precisions.values():
        moved += [architecture.denoisers, architecture.graphs]
    requested = dict.fromkeys(architecture.graphs, constraints.engine)
    return [
        requested | dict.fromkeys([*constraints.on_torch, *constraints.never_compiled, *graphs], TORCH)
        for graphs in moved
    ]


def _size_choices(architecture: Architecture) -> list[Size]:
    """Returns the choices of `--max-size`, from the largest down."""
    width, height = architecture.native_width, architecture.native_height
    most = 2 if max(width, height) <= 512 else 1.5
    return [(int(width * factor), int(height * factor)) for factor in _SIZE_FACTORS if factor <= most]


def _tile_choices(
    architecture: Architecture, constraints: PlanConstraints, small_tiles_only: bool
) -> Sequence[int | None]:
    """Returns the choices of the VAE's tile size, from the best down. None means no tiling."""
    if constraints.vae_tile:
        return [] if small_tiles_only else [constraints.vae_tile]
    if small_tiles_only:
        return small_tiles(architecture)
    return [None, *usual_tiles(architecture)]
