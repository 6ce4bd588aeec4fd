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
from .serving_setup import Layout
from .sizes import ModelSizes

# As multiples of the native side, from the best down.
_SIZE_FACTORS = (2, 1.75, 1.5, 1.25, 1)
# The VAE's scores number the square of its latents' positions, and not all of TensorRT's layers take over 2^31 values.
_MOST_VAE_POSITIONS = 46_340


@dataclass(frozen=True)
class Wishes:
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


def plan_for_gpu(sizes: ModelSizes, wishes: Wishes, room: int) -> Layout:
    """The first that fits in `room` bytes. If none does, the one that comes nearest."""
    needs = []
    for layout in _gpu_layouts(sizes.architecture, wishes):
        need = gpu_memory(sizes, layout).total
        if need <= room:
            return layout
        needs.append((need, layout))
    return min(needs, key=lambda pair: pair[0])[1]


def plan_for_cpu(sizes: ModelSizes, wishes: Wishes, room: int) -> Layout:
    """A CPU's graphs take any shape, and take memory only for the shape at hand. So only the tile is chosen."""
    architecture = sizes.architecture
    size, engines = wishes.max_size or default_size(architecture), dict.fromkeys(architecture.graphs, wishes.engine)
    limits = Limits(*size, wishes.max_batch or DEFAULT_MAX_BATCH, wishes.vae_tile)
    if not wishes.vae_tile:
        limits = with_tile_that_fits(architecture, limits, cpu_weight_bytes(sizes, engines), room)
    return Layout(limits, engines, wishes.precisions, profiles={})


def _gpu_layouts(architecture: Architecture, wishes: Wishes) -> Iterator[Layout]:
    """From the best down. The last thing in this order is the first to be given up.

    Tiles below the native size come last, since they change every picture. A smaller size refuses requests, while a
    smaller batch only slows them.
    """
    max_sizes = [wishes.max_size] if wishes.max_size else _sizes(architecture)
    batches = [wishes.max_batch] if wishes.max_batch else [DEFAULT_MAX_BATCH, DEFAULT_MAX_BATCH // 2, 1]
    native_side = max(architecture.native_width, architecture.native_height)
    batch_sides = (usual_side(architecture), (usual_side(architecture) + native_side) // 2, native_side)
    # PyTorch takes the VAE at usual sizes only where no smaller tile may be chosen instead.
    vae_sides = [usual_side(architecture), native_side] if wishes.vae_tile else [usual_side(architecture)]
    for are_small, engines, size, batch, batch_side in product(
        (False, True), _engine_choices(architecture, wishes), max_sizes, batches, batch_sides
    ):
        for tile in _tiles(architecture, wishes, are_small):
            limits = Limits(*size, batch, tile)
            whole = Layout(limits, engines, wishes.precisions, plan_profiles(architecture, limits, batch_side))
            yield from _vae_choices(architecture, whole, batch_side, vae_sides)


def _vae_choices(architecture: Architecture, whole: Layout, batch_side: int, sides: list[int]) -> Iterator[Layout]:
    """TensorRT at every size, and then only up to each of these sides."""
    on_tensorrt = tuple(graph for graph in VAE_GRAPHS if whole.engines[graph] == TENSORRT)
    if not on_tensorrt or _suits_tensorrt(architecture, whole):
        yield whole
    if not on_tensorrt:
        return
    for side in sides:
        narrow = plan_profiles(architecture, whole.limits, batch_side, side)
        profiles = whole.profiles | {graph: narrow[graph] for graph in on_tensorrt}
        layout = replace(whole, profiles=profiles, torch_past_profiles=on_tensorrt)
        if profiles != whole.profiles and _suits_tensorrt(architecture, layout):
            yield layout


def _suits_tensorrt(architecture: Architecture, layout: Layout) -> bool:
    compiled = [graph for graph in VAE_GRAPHS if layout.engines[graph] == TENSORRT]
    largest = [profile.max_shape for graph in compiled for profile in layout.profiles[graph]]
    positions = max(shape.latent_height * shape.latent_width for shape in largest)
    return architecture.has_tiny_vae or positions <= _MOST_VAE_POSITIONS


def _engine_choices(architecture: Architecture, wishes: Wishes) -> list[dict[str, str]]:
    """PyTorch's denoisers share their weights, and their attention is fused even in fp32."""
    moved: list[tuple[str, ...]] = [()]
    # PyTorch would run an int8 denoiser in floats.
    if not wishes.is_engine_fixed and "int8" not in wishes.precisions.values():
        moved += [architecture.denoisers, architecture.graphs]
    wished = dict.fromkeys(architecture.graphs, wishes.engine)
    return [wished | dict.fromkeys([*wishes.on_torch, *graphs], TORCH) for graphs in moved]


def _sizes(architecture: Architecture) -> list[Size]:
    width, height = architecture.native_width, architecture.native_height
    most = 2 if max(width, height) <= 512 else 1.5
    return [(int(width * factor), int(height * factor)) for factor in _SIZE_FACTORS if factor <= most]


def _tiles(architecture: Architecture, wishes: Wishes, are_small: bool) -> Sequence[int | None]:
    if wishes.vae_tile:
        return [] if are_small else [wishes.vae_tile]
    return small_tiles(architecture) if are_small else [None, *usual_tiles(architecture)]
