"""Predicts the GPU memory of a pipeline, in bytes.

TensorRT's factors are fitted to its log, and PyTorch's come from counting tensors.
"""

from typing import NamedTuple

from ...pipeline.engines import ONNXRUNTIME, TENSORRT, TORCH
from ...pipeline.models.architecture import VAE_GRAPHS, Architecture
from ...pipeline.spec.graph_inputs import ShapesOf, buffer_lengths, input_shapes, largest_input_shapes, output_shapes
from ...pipeline.spec.profiles import Shape
from .serving_setup import VALUE_BYTES, ServingSetup
from .sizes import ENCODER_VALUES, ModelSizes

# The CUDA context, the libraries' kernels, TensorRT's execution contexts and the CUDA graphs; and the prompt cache.
CONTEXT_BYTES = 600_000_000
# These multiply the fitted figures, since another card or TensorRT picks other kernels.
_WEIGHTS_ALLOWANCE, _SCRATCH_ALLOWANCE = 1.02, 1.05
# This multiplies PyTorch's live tensors, to allow for cuDNN's workspace and the blocks that the allocator can't reuse.
_TORCH_ALLOWANCE = 1.5
# TensorRT's bytes per pixel and per `vae_channels`, at the convolutions' peak. The inner key is the bytes in a value.
_VAE_BYTES = {"vae_decoder": {2: 11.6, 4: 14.3}, "vae_encoder": {2: 6.2, 4: 8.3}}
# The values per pixel and channel that TensorRT holds beside attention's scores, and that PyTorch holds at its peak.
_VAE_VALUES_BESIDE_SCORES = {"vae_decoder": 1.54, "vae_encoder": 1.04}
_VAE_TORCH_VALUES = 5.0
# The safety checker is always CLIP's ViT-L/14.
_SAFETY_CHECKER_TOKENS, _SAFETY_CHECKER_WIDTH = 257, 1024


class GpuMemory(NamedTuple):
    """The bytes that a pipeline takes on one GPU, by what they are used for."""

    # The compiled graphs' weights.
    weights: int
    # The one buffer that TensorRT's graphs share.
    scratch: int
    # PyTorch's weights, and its or ONNX Runtime's working memory.
    libraries: int
    # The graphs' inputs and outputs.
    buffers: int
    # The LoRA cache, and the graphs' LoRA inputs.
    loras: int = 0
    context: int = CONTEXT_BYTES

    @property
    def total(self) -> int:
        return sum(self)


def gpu_memory(sizes: ModelSizes, setup: ServingSetup) -> GpuMemory:
    """Predicts what serving the pipeline with this setup takes on each GPU."""
    on_tensorrt = [graph for graph, engine in setup.engines.items() if engine == TENSORRT]
    on_onnxruntime = [graph for graph, engine in setup.engines.items() if engine == ONNXRUNTIME]
    return GpuMemory(
        weights=sum(weight_bytes(sizes, setup, graph) for graph in (*on_tensorrt, *on_onnxruntime)),
        scratch=max((scratch_bytes(sizes, setup, graph) for graph in on_tensorrt), default=0),
        libraries=int(_torch_bytes(sizes, setup) + _onnxruntime_bytes(sizes, setup, on_onnxruntime)),
        buffers=_buffer_bytes(sizes.architecture, setup),
        loras=_lora_bytes(sizes.architecture, setup),
    )


def weight_bytes(sizes: ModelSizes, setup: ServingSetup, graph: str) -> int:
    """Predicts the size of a compiled graph's weights on the GPU."""
    return int(_WEIGHTS_ALLOWANCE * sizes.graphs[graph] * VALUE_BYTES[setup.precisions[graph]])


def scratch_bytes(sizes: ModelSizes, setup: ServingSetup, graph: str) -> int:
    """Predicts TensorRT's scratch memory for the graph's largest profile. A cached denoiser counts as the whole one."""
    value_bytes = VALUE_BYTES[setup.precisions[graph]]
    needs = (_tensorrt_bytes(sizes, graph, profile.max_shape, value_bytes) for profile in setup.profiles[graph])
    return int(_SCRATCH_ALLOWANCE * max(needs))


def _tensorrt_bytes(sizes: ModelSizes, graph: str, shape: Shape, value_bytes: int) -> float:
    """Predicts TensorRT's scratch memory for one shape."""
    architecture = sizes.architecture
    if graph in architecture.denoisers:
        has_controlnet = "controlnet" in architecture.components_of(graph)
        return sizes.denoiser.tensorrt_bytes(shape, value_bytes, has_controlnet)
    if graph not in VAE_GRAPHS:
        return _encoder_bytes(sizes, graph, shape.batch_size, value_bytes)
    positions = shape.latent_height * shape.latent_width
    layer = positions * architecture.vae_scale**2 * architecture.vae_channels
    in_convolutions = layer * _VAE_BYTES[graph][value_bytes]
    if architecture.has_tiny_vae:
        return in_convolutions
    # Its attention has one wide head, which TensorRT doesn't fuse: the scores are held before the softmax and after.
    in_attention = (
        2 * (positions * architecture.vae_patch_size**2) ** 2 + layer * _VAE_VALUES_BESIDE_SCORES[graph]
    ) * value_bytes
    return max(in_convolutions, in_attention)


def _encoder_bytes(sizes: ModelSizes, graph: str, batch_size: int, value_bytes: int) -> float:
    """Predicts the working memory of the text encoder or the safety checker."""
    values = _SAFETY_CHECKER_TOKENS * _SAFETY_CHECKER_WIDTH * ENCODER_VALUES
    if graph == "text_encoder":
        values = sizes.text_values
    return batch_size * values * value_bytes


def _working_bytes(sizes: ModelSizes, setup: ServingSetup, graph: str) -> float:
    """Predicts a graph's working memory in PyTorch or ONNX Runtime.

    Unlike TensorRT, they fuse all attention, and take memory only for the shape at hand.
    """
    architecture, limits, value_bytes = sizes.architecture, setup.limits, VALUE_BYTES[setup.precisions[graph]]
    largest = [profile.max_shape for profile in setup.profiles[graph]]
    if graph in VAE_GRAPHS:
        live = limits.max_vae_area * architecture.vae_channels * _VAE_TORCH_VALUES * value_bytes
    elif graph in architecture.denoisers:
        has_controlnet = "controlnet" in architecture.components_of(graph)
        # A profile's corner may be larger than any image that is admitted.
        most_positions = limits.max_area // architecture.vae_scale**2 + 1
        shapes = [
            shape._replace(latent_height=1, latent_width=min(shape.latent_height * shape.latent_width, most_positions))
            for shape in largest
        ]
        live = max(sizes.denoiser.torch_bytes(shape, value_bytes, has_controlnet) for shape in shapes)
    else:
        live = _encoder_bytes(sizes, graph, largest[0].batch_size, value_bytes)
    if graph in setup.offloaded:
        live += sizes.largest_text_layer * value_bytes
    return _TORCH_ALLOWANCE * live


def _torch_bytes(sizes: ModelSizes, setup: ServingSetup) -> float:
    """Predicts the weights and working memory of the graphs that PyTorch runs."""
    architecture = sizes.architecture
    graphs = [graph for graph, engine in setup.engines.items() if engine == TORCH] + list(setup.torch_past_profiles)
    # Graphs share a component, unless they differ in precision.
    loaded = {
        (component, sizes.held_bytes(component, setup.precisions[graph], graph in setup.quantized))
        for graph in graphs
        for component in architecture.components_of(graph)
        if graph not in setup.offloaded
    }
    weights = sum(size for _, size in loaded)
    working = {graph: _working_bytes(sizes, setup, graph) for graph in graphs}
    # The CUDA graphs keep a pool to themselves.
    captured = max((need for graph, need in working.items() if architecture.gets_cuda_graphs(graph)), default=0)
    return _WEIGHTS_ALLOWANCE * weights + max(working.values(), default=0) + captured


def _onnxruntime_bytes(sizes: ModelSizes, setup: ServingSetup, graphs: list[str]) -> float:
    """Predicts ONNX Runtime's working memory. Each graph keeps its own pool, but the VAE's are emptied after a call."""
    working = {graph: _working_bytes(sizes, setup, graph) for graph in graphs}
    vae = [working.pop(graph) for graph in VAE_GRAPHS if graph in working]
    return sum(working.values()) + max(vae, default=0)


def _buffer_bytes(architecture: Architecture, setup: ServingSetup) -> int:
    """Predicts the size of the buffers that hold the graphs' inputs and outputs."""

    def largest(graph: str, shapes_of: ShapesOf) -> int:
        lengths = buffer_lengths(shapes_of, graph, setup.profiles[graph], architecture)
        return 4 * sum(length for name, length in lengths.items() if name not in architecture.lora_inputs(graph))

    staged = [graph for graph, engine in setup.engines.items() if engine != TORCH or graph in architecture.denoisers]
    outputs = [largest(graph, output_shapes) for graph in staged]
    # The caller gets a copy of the outputs.
    return sum(largest(graph, input_shapes) for graph in staged) + sum(outputs) + max(outputs)


def _lora_bytes(architecture: Architecture, setup: ServingSetup) -> int:
    """Predicts the size of the LoRA cache, and of a buffer for each LoRA input, which the graphs share."""
    if not (layout := architecture.loras):
        return 0
    lengths: dict[str, int] = {}
    for graph, profiles in setup.profiles.items():
        lengths |= buffer_lengths(largest_input_shapes, graph, profiles, architecture)
    buffers = layout.value_bytes * sum(lengths[name] for name in layout.inputs)
    return layout.device_cache_bytes(setup.limits.max_batch) + buffers
