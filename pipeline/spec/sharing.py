"""Which graphs two pipelines have in common, and the memory that they save on a device by holding those once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..engines import TENSORRT, TORCH
from .graph_inputs import input_shapes, largest_input_shapes, output_shapes
from .manifest import Manifest
from .profiles import Shape

_ANY_SHAPE = Shape(1, 8, 8, 1)
# The cache of prompts' embeddings, which is each pipeline's own.
_PROMPT_CACHE_BYTES = 64 * 2**20


def graph_key(manifest: Manifest, graph: str) -> str:
    """All that the graph's engine is opened from. Graphs with equal keys can be run by one engine."""
    record, architecture = manifest.graphs[graph], manifest.architecture
    key: list[object] = [graph, record.fingerprint, record.files, record.engine, record.precision]
    key += [manifest.plans.get(graph), manifest.profiles.get(graph), graph in manifest.torch_past_profiles]
    key += [graph in manifest.quantized, graph in manifest.offloaded]
    key += [manifest.weights.get(component) for component in torch_components(manifest, graph)]
    key += [shapes_of(graph, _ANY_SHAPE, architecture) for shapes_of in (input_shapes, output_shapes)]
    if manifest.profiles:
        # A GPU's engine has buffers for the highest LoRA rank.
        key.append(largest_input_shapes(graph, _ANY_SHAPE, architecture))
    return repr(key)


def have_same_graphs(one: Manifest, other: Manifest) -> bool:
    """Whether the two share all their engines, once both have been built."""
    one, other = replace(one, plans={}), replace(other, plans={})
    return [graph_key(one, graph) for graph in one.graphs] == [graph_key(other, graph) for graph in other.graphs]


def torch_components(manifest: Manifest, graph: str) -> Sequence[str]:
    """The components whose PyTorch weights the graph's engine may load."""
    if manifest.graphs[graph].engine == TORCH or graph in manifest.torch_past_profiles:
        return manifest.architecture.components_of(graph)
    return ()


def shared_weight_bytes(manifest: Manifest, loaded: Iterable[Manifest], on_gpu: bool) -> int:
    """The size of this pipeline's weights that a device holds already, if it has the pipelines `loaded`."""
    held = {graph_key(other, graph) for other in loaded for graph in other.graphs}
    total, shared_components, own_components = 0, set[str](), set[str]()
    for graph, record in manifest.graphs.items():
        components = torch_components(manifest, graph)
        if graph_key(manifest, graph) not in held:
            own_components.update(components)
            continue
        if on_gpu or record.engine == TORCH:
            shared_components.update(components)
        if on_gpu and record.engine == TENSORRT and graph in manifest.plans:
            total += manifest.plans[graph].size
        elif record.engine != TORCH:
            total += sum(file["size"] for file in record.files.values())
    # A graph that is not shared loads all its components again.
    for component in shared_components - own_components:
        total += _held_bytes(manifest, component)
    return total


def _held_bytes(manifest: Manifest, component: str) -> int:
    """The least that a component's PyTorch weights take on the device."""
    size = sum(file["size"] for file in manifest.weights[component].files.values())
    components_of = manifest.architecture.components_of
    if any(component in components_of(graph) for graph in manifest.offloaded):
        return 0
    if any(component in components_of(graph) for graph in manifest.quantized):
        return size // (4 if manifest.weights[component].precision == "fp32" else 2)
    return size


def scratch_bytes(manifest: Manifest) -> int:
    """The size of the scratch buffer that its TensorRT plans need."""
    return max((size for plan in manifest.plans.values() for size in plan.scratch_sizes), default=0)


def added_bytes(manifests: Iterable[Manifest], on_gpu: bool) -> list[int]:
    """What each pipeline adds to a device's memory, if they are loaded in this order.

    On a CPU that is only weights, since working memory is given back after each image.
    """
    loaded: list[Manifest] = []
    added = []
    for manifest in manifests:
        if on_gpu:
            added.append(_added_gpu_bytes(manifest, loaded))
        else:
            added.append(manifest.weight_file_bytes - shared_weight_bytes(manifest, loaded, on_gpu=False))
        loaded.append(manifest)
    return added


def _added_gpu_bytes(manifest: Manifest, loaded: list[Manifest]) -> int:
    for other in loaded:
        # The engines' buffers and working memory are shared too, and so is the CUDA context.
        if have_same_graphs(manifest, other) and _plans_agree(manifest, other):
            return max(0, manifest.gpu_bytes - other.gpu_bytes) + _PROMPT_CACHE_BYTES
    need = manifest.gpu_bytes - shared_weight_bytes(manifest, loaded, on_gpu=True)
    # A scratch buffer can't grow, so a pipeline that needs a larger one gets a whole new one.
    if any(scratch_bytes(manifest) <= scratch_bytes(other) for other in loaded):
        need -= scratch_bytes(manifest)
    return max(0, need)


def _plans_agree(one: Manifest, other: Manifest) -> bool:
    """A plan that is not built yet will be the other pipeline's, which the build reuses."""
    return all(one.plans[graph] == other.plans[graph] for graph in one.plans.keys() & other.plans.keys())
