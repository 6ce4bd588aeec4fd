"""Chooses the best layout that fits. These are plain functions: the same model and room give the same layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from ...pipeline.engines import TENSORRT, TORCH
from ...pipeline.models.architecture import VAE_GRAPHS, Architecture, Size
from ...pipeline.spec.cpu_memory import with_tile_that_fits
from ...pipeline.spec.manifest import Limits
from ...pipeline.spec.tile_sizes import small_tiles, usual_tiles
from ..settings import DEFAULT_MAX_BATCH
from .gpu import gpu_memory
from .host import cpu_weight_bytes
from .profiles import plan_profiles, usual_side
from .serving_setup import ServingSetup
from .sizes import ModelSizes

# As multiples of the native side, from the best down.
_SIZE_FACTORS = (2, 1.75, 1.5, 1.25, 1)
# The VAE's scores number the square of its latents' positions, and not all of TensorRT's layers take over 2^31 values.
_MOST_VAE_POSITIONS = 46_340


@dataclass(frozen=True)
class PlanConstraints:
    """What a layout must keep to. Where a limit is None, the planner chooses."""

    engine: str
    # By graph.
    precisions: dict[str, str]
    # Whether the user named the engine, so that no other may take its place to save memory.
    is_engine_fixed: bool = False
    max_size: Size | None = None
    max_batch: int | None = None
    vae_tile: int | None = None
    # The graphs that only PyTorch can run, whatever the memory.
    on_torch: frozenset[str] = field(default_factory=frozenset)


def default_size(architecture: Architecture) -> Size:
    return _sizes(architecture)[0]


def plan_for_gpu(sizes: ModelSizes, constraints: PlanConstraints, available_bytes: int) -> ServingSetup:
    """The first that fits in `available_bytes` bytes. If none does, the one that comes nearest."""
    needs = []
    for setup in _gpu_setups(sizes.architecture, constraints):
        need = gpu_memory(sizes, setup).total
        if need <= available_bytes:
            return setup
        needs.append((need, setup))
    return min(needs, key=lambda pair: pair[0])[1]


def plan_for_cpu(sizes: ModelSizes, constraints: PlanConstraints, available_bytes: int) -> ServingSetup:
    """A CPU's graphs take any shape, and take memory only for the shape at hand. So only the tile is chosen."""
    architecture = sizes.architecture
    size, engines = (
        constraints.max_size or default_size(architecture),
        dict.fromkeys(architecture.graphs, constraints.engine),
    )
    limits = Limits(*size, constraints.max_batch or DEFAULT_MAX_BATCH, constraints.vae_tile)
    if not constraints.vae_tile:
        limits = with_tile_that_fits(architecture, limits, cpu_weight_bytes(sizes, engines), available_bytes)
    return ServingSetup(limits, engines, constraints.precisions, profiles={})


def _gpu_setups(architecture: Architecture, constraints: PlanConstraints) -> Iterator[ServingSetup]:
    """From the best down. The last thing in this order is the first to be given up.

    Tiles below the native size come last, since they change every picture. A smaller size refuses requests, while a
    smaller batch only slows them.
    """
    max_sizes = [constraints.max_size] if constraints.max_size else _sizes(architecture)
    batches = [constraints.max_batch] if constraints.max_batch else [DEFAULT_MAX_BATCH, DEFAULT_MAX_BATCH // 2, 1]
    native_side = max(architecture.native_width, architecture.native_height)
    batch_sides = (usual_side(architecture), (usual_side(architecture) + native_side) // 2, native_side)
    # PyTorch takes the VAE at usual sizes only where no smaller tile may be chosen instead.
    vae_sides = [usual_side(architecture), native_side] if constraints.vae_tile else [usual_side(architecture)]
    for are_small, engines, size, batch, batch_side in product(
        (False, True), _engine_choices(architecture, constraints), max_sizes, batches, batch_sides
    ):
        for tile in _tiles(architecture, constraints, are_small):
            limits = Limits(*size, batch, tile)
            whole = ServingSetup(
                limits, engines, constraints.precisions, plan_profiles(architecture, limits, batch_side)
            )
            yield from _vae_choices(architecture, whole, batch_side, vae_sides)


def _vae_choices(
    architecture: Architecture, whole: ServingSetup, batch_side: int, sides: list[int]
) -> Iterator[ServingSetup]:
    """TensorRT at every size, and then only up to each of these sides."""
    on_tensorrt = tuple(graph for graph in VAE_GRAPHS if whole.engines[graph] == TENSORRT)
    if not on_tensorrt or _suits_tensorrt(architecture, whole):
        yield whole
    if not on_tensorrt:
        return
    for side in sides:
        narrow = plan_profiles(architecture, whole.limits, batch_side, side)
        profiles = whole.profiles | {graph: narrow[graph] for graph in on_tensorrt}
        setup = replace(whole, profiles=profiles, torch_past_profiles=on_tensorrt)
        if profiles != whole.profiles and _suits_tensorrt(architecture, setup):
            yield setup


def _suits_tensorrt(architecture: Architecture, setup: ServingSetup) -> bool:
    compiled = [graph for graph in VAE_GRAPHS if setup.engines[graph] == TENSORRT]
    largest = [profile.max_shape for graph in compiled for profile in setup.profiles[graph]]
    positions = max(shape.latent_height * shape.latent_width for shape in largest)
    return architecture.has_tiny_vae or positions <= _MOST_VAE_POSITIONS


def _engine_choices(architecture: Architecture, constraints: PlanConstraints) -> list[dict[str, str]]:
    """PyTorch's denoisers share their weights, and their attention is fused even in fp32."""
    moved: list[tuple[str, ...]] = [()]
    # PyTorch would run an int8 denoiser in floats.
    if not constraints.is_engine_fixed and "int8" not in constraints.precisions.values():
        moved += [architecture.denoisers, architecture.graphs]
    requested = dict.fromkeys(architecture.graphs, constraints.engine)
    return [requested | dict.fromkeys([*constraints.on_torch, *graphs], TORCH) for graphs in moved]


def _sizes(architecture: Architecture) -> list[Size]:
    width, height = architecture.native_width, architecture.native_height
    most = 2 if max(width, height) <= 512 else 1.5
    return [(int(width * factor), int(height * factor)) for factor in _SIZE_FACTORS if factor <= most]


def _tiles(architecture: Architecture, constraints: PlanConstraints, are_small: bool) -> Sequence[int | None]:
    if constraints.vae_tile:
        return [] if are_small else [constraints.vae_tile]
    return small_tiles(architecture) if are_small else [None, *usual_tiles(architecture)]
