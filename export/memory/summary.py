"""Says what a memory plan chose and why, to people and to programs."""

import math
from dataclasses import replace
from typing import Any

from ...pipeline.engines import ENGINE_TITLES, TORCH
from ...pipeline.loras.layout import LoraLayout
from ...pipeline.spec.cpu_memory import MARGIN
from ..settings import DEFAULT_MAX_BATCH
from .gpu import gpu_memory
from .host import disk_bytes, export_host_bytes
from .memory_plan import MemoryPlan
from .search import default_size


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def memory_plan_as_json(memory_plan: MemoryPlan, notes: list[str]) -> dict[str, Any]:
    """Returns what `ops export --dry-run --json` prints. Users' programs read these keys."""
    setup = memory_plan.setup
    return {
        "fits": memory_plan.fits,
        "max_size": _max_size(memory_plan),
        "max_batch": setup.limits.max_batch,
        "vae_tile": setup.limits.vae_tile,
        "gpu_memory_bytes": memory_plan.gpu_bytes,
        "host_memory_bytes": max(
            export_host_bytes(memory_plan.sizes, setup, memory_plan.on_gpu), memory_plan.serving_host_bytes
        ),
        "disk_bytes": disk_bytes(memory_plan.sizes, setup, memory_plan.on_gpu),
        "graphs": {
            graph: {"engine": engine, "precision": setup.weights_precision(graph)}
            for graph, engine in setup.engines.items()
        },
        "offloaded": list(setup.offloaded),
        "budget_bytes": memory_plan.budget.total,
        "other_pipelines": memory_plan.budget.others,
        "notes": notes,
    }


def describe_memory_plan(memory_plan: MemoryPlan) -> list[str]:
    """Returns the memory plan's figures, as lines for the user."""
    setup, sizes = memory_plan.setup, memory_plan.sizes
    lines = [f"Plan for {_describe_budget(memory_plan)}:", f"  Limits  {_describe_limits(memory_plan)}"]
    groups: dict[str, list[str]] = {}
    for graph, engine in setup.engines.items():
        title = ENGINE_TITLES.get(engine, "The faster of ONNX Runtime and OpenVINO")
        groups.setdefault(f"{title} in {setup.weights_precision(graph)}", []).append(graph)
    lines += [f"  Graphs  {title}: {', '.join(graphs)}" for title, graphs in groups.items()]
    if memory_plan.on_gpu:
        memory = gpu_memory(sizes, setup)
        uses = {
            "compiled weights": memory.weights,
            "scratch": memory.scratch,
            "PyTorch or ONNX Runtime": memory.libraries,
            "inputs and outputs": memory.buffers,
            "LoRAs": memory.loras,
            "CUDA": memory.context,
        }
        listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in uses.items() if size >= 5e7)
        lines.append(f"  GPU     {gigabytes(memory.total)}: {listed}")
    exporting, serving = export_host_bytes(sizes, setup, memory_plan.on_gpu), memory_plan.serving_host_bytes
    lines.append(f"  Host    {gigabytes(exporting)} to export, and {gigabytes(serving)} to serve")
    if layout := sizes.architecture.loras:
        lines.append(f"  LoRAs   {_describe_loras(layout, memory_plan)}")
    lines.append(f"  Disk    {gigabytes(disk_bytes(sizes, setup, memory_plan.on_gpu))}, besides the model itself")
    return lines


def explain_choices(memory_plan: MemoryPlan) -> list[str]:
    """Returns a sentence for each thing that was given up to make the pipeline fit."""
    setup, constraints, architecture = memory_plan.setup, memory_plan.constraints, memory_plan.sizes.architecture
    limits, precision = setup.limits, constraints.precisions[architecture.denoisers[0]]
    notes = []
    width, height = default_size(architecture)
    if not constraints.max_size and (limits.max_width, limits.max_height) != (width, height):
        notes.append(f"To fit, the size is limited to {_max_size(memory_plan)}, and not the usual {width}x{height}.")
        on_torch = memory_plan.with_constraints(engine=TORCH)
        if precision != "int8" and on_torch.fits and on_torch.setup.limits.max_area > limits.max_area:
            notes.append(f"With --engine torch it would be {_max_size(on_torch)}.")
    if not constraints.max_batch and limits.max_batch < DEFAULT_MAX_BATCH:
        notes.append(f"To fit, the batch is limited to {limits.max_batch}, and not the usual {DEFAULT_MAX_BATCH}.")
    if limits.vae_tile and not constraints.vae_tile:
        notes.append(f"To fit, a picture with a side over {limits.vae_tile} px is tiled, which changes it slightly.")
    moved = [graph for graph, engine in setup.engines.items() if engine != constraints.engine]
    if moved := [graph for graph in moved if graph not in constraints.on_torch | constraints.never_compiled]:
        notes.append(
            f"To fit, PyTorch runs {', '.join(moved)}, for which {ENGINE_TITLES[constraints.engine]} needs more."
        )
    if setup.offloaded:
        notes.append("To fit, the text encoder stays in host memory, and is copied to the GPU for each new prompt.")
    if setup.quantized and not constraints.is_quantized:
        notes.append("To fit, the transformer has 8-bit weights, which changes every picture slightly.")
    if setup.torch_past_profiles:
        graph = setup.torch_past_profiles[-1]
        side = setup.profiles[graph][0].max_shape.latent_width * architecture.vae_scale
        notes.append(f"PyTorch runs the VAE at sides over {side} px, where TensorRT would need far more memory.")
    if memory_plan.on_gpu and precision != "fp32" and setup.precisions["vae_decoder"] == "fp32":
        notes.append("The VAE is in fp32, since it overflows in fp16. One that was mended for it (--vae) needs less.")
    return notes


def explain_shortfall(memory_plan: MemoryPlan) -> str:
    """Says why the pipeline doesn't fit, and what would."""
    subject = "It"
    if memory_plan.flags:
        subject = f"With this {' and '.join(memory_plan.flags)} it"
    where = "on the GPU" if memory_plan.on_gpu else "to serve"
    return (
        f"{subject} needs at least {gigabytes(memory_plan.required_bytes)} {where}, "
        f"which does not fit in {_describe_budget(memory_plan)}; {_what_would_fit(memory_plan)}"
    )


def _what_would_fit(memory_plan: MemoryPlan) -> str:
    """Returns advice on the smallest change that would make the pipeline fit."""
    single_flags = [[flag] for flag in memory_plan.flags]
    for flags in [*single_flags, memory_plan.flags]:
        relaxed = memory_plan.without_flags(flags)
        if flags and relaxed.fits:
            fitting = _describe_limits(relaxed)
            if "--engine" in flags:
                engine = relaxed.setup.engines[memory_plan.sizes.architecture.denoisers[0]]
                fitting += f", on {ENGINE_TITLES[engine]}"
            return f"leave out {' and '.join(flags)} for what does: {fitting}"
    others = memory_plan.budget.others
    if others and replace(memory_plan, budget=memory_plan.budget._replace(others={})).fits:
        return f"pass another --repository, or first export {' and '.join(others)} again with smaller limits"
    in_fp16 = memory_plan.with_constraints(precisions=dict.fromkeys(memory_plan.constraints.precisions, "fp16"))
    if memory_plan.on_gpu and set(memory_plan.constraints.precisions.values()) == {"fp32"} and in_fp16.fits:
        return "leave out --precision fp32, since it fits in fp16"
    if not memory_plan.on_gpu and memory_plan.is_refused and (smaller := _smaller_on_a_cpu(memory_plan)):
        return f"it fits with {smaller}"
    least = math.ceil((memory_plan.required_bytes + sum(others.values())) / (1 - MARGIN) / 1e8) * 1e8
    advice = f"it takes {gigabytes(least)} in all, or a smaller model"
    if not memory_plan.on_gpu and "text_encoder_3" in memory_plan.sizes.components:
        advice += f". --no-t5 saves {gigabytes(memory_plan.sizes.stored_bytes('text_encoder_3', 'fp32'))}"
    return advice


def _smaller_on_a_cpu(memory_plan: MemoryPlan) -> str | None:
    """Returns flags with which a transformer fits. A CPU's memory plan chooses none of them by itself."""
    architecture = memory_plan.sizes.architecture
    width, height = native = architecture.native_width, architecture.native_height
    smaller = memory_plan.with_constraints(max_size=native, max_batch=1)
    flags = f"--max-size {width}x{height} --max-batch 1"
    if smaller.fits:
        return flags
    if smaller.with_constraints(is_quantized=True).fits:
        return f"--precision int8 {flags}"
    return None


def _describe_loras(layout: LoraLayout, memory_plan: MemoryPlan) -> str:
    max_batch = memory_plan.setup.limits.max_batch
    words = (
        f"up to rank {layout.max_rank}, with a cache of {layout.host_cache_bytes(max_batch) / 1e6:,.0f} MB on the host"
    )
    if memory_plan.on_gpu:
        words += f" and {layout.device_cache_bytes(max_batch) / 1e6:,.0f} MB on the GPU"
    return words


def _max_size(memory_plan: MemoryPlan) -> str:
    return f"{memory_plan.setup.limits.max_width}x{memory_plan.setup.limits.max_height}"


def _describe_budget(memory_plan: MemoryPlan) -> str:
    budget = memory_plan.budget
    less = [f"a margin of {MARGIN:.0%}", *(f"{gigabytes(size)} for {name}" for name, size in budget.others.items())]
    return f"{gigabytes(budget.total)} ({budget.origin}), less {' and '.join(less)}"


def _describe_limits(memory_plan: MemoryPlan) -> str:
    setup, architecture = memory_plan.setup, memory_plan.sizes.architecture
    words = f"up to {_max_size(memory_plan)}, batch {setup.limits.max_batch}"
    if setup.profiles and setup.limits.max_batch > 1:
        side = setup.profiles[architecture.denoisers[0]][-1].max_shape.latent_width * architecture.vae_scale
        words += f" at sides up to {side} px"
    if setup.limits.vae_tile:
        words += f", VAE tiles of {setup.limits.vae_tile} px"
    return words
