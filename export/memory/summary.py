"""Says what a memory plan chose and why, to people and to programs."""

import math
from dataclasses import replace
from typing import Any

from ...pipeline.engines import ENGINE_TITLES, TORCH
from ...pipeline.spec.cpu_memory import MARGIN
from ..settings import DEFAULT_MAX_BATCH
from .gpu import gpu_memory
from .host import disk_bytes, export_host_bytes
from .memory_plan import MemoryPlan
from .search import default_size


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def memory_plan_as_json(plan: MemoryPlan, notes: list[str]) -> dict[str, Any]:
    layout = plan.layout
    return {
        "fits": plan.fits,
        "max_size": _max_size(plan),
        "max_batch": layout.limits.max_batch,
        "vae_tile": layout.limits.vae_tile,
        "gpu_memory_bytes": plan.gpu_bytes,
        "host_memory_bytes": max(export_host_bytes(plan.sizes, layout, plan.on_gpu), plan.serving_host_bytes),
        "disk_bytes": disk_bytes(plan.sizes, layout, plan.on_gpu),
        "graphs": {
            graph: {"engine": engine, "precision": layout.precisions[graph]} for graph, engine in layout.engines.items()
        },
        "budget_bytes": plan.budget.total,
        "other_pipelines": plan.budget.others,
        "notes": notes,
    }


def describe_memory_plan(plan: MemoryPlan) -> list[str]:
    """Its figures, a line each."""
    layout, sizes = plan.layout, plan.sizes
    lines = [f"Plan for {_describe_budget(plan)}:", f"  Limits  {_describe_limits(plan)}"]
    groups: dict[str, list[str]] = {}
    for graph, engine in layout.engines.items():
        title = ENGINE_TITLES.get(engine, "The faster of ONNX Runtime and OpenVINO")
        groups.setdefault(f"{title} in {layout.precisions[graph]}", []).append(graph)
    lines += [f"  Graphs  {title}: {', '.join(graphs)}" for title, graphs in groups.items()]
    if plan.on_gpu:
        memory = gpu_memory(sizes, layout)
        parts = {
            "compiled weights": memory.weights,
            "scratch": memory.scratch,
            "PyTorch or ONNX Runtime": memory.libraries,
            "inputs and outputs": memory.buffers,
            "CUDA": memory.context,
        }
        listed = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items() if size >= 5e7)
        lines.append(f"  GPU     {gigabytes(memory.total)}: {listed}")
    exporting, serving = export_host_bytes(sizes, layout, plan.on_gpu), plan.serving_host_bytes
    lines.append(f"  Host    {gigabytes(exporting)} to export, and {gigabytes(serving)} to serve")
    lines.append(f"  Disk    {gigabytes(disk_bytes(sizes, layout, plan.on_gpu))}, besides the model itself")
    return lines


def explain_choices(plan: MemoryPlan) -> list[str]:
    """What was given up to make it fit. Nothing, for a plan with room to spare."""
    layout, wishes, architecture = plan.layout, plan.wishes, plan.sizes.architecture
    limits, notes, precision = layout.limits, [], wishes.precisions[architecture.denoisers[0]]
    width, height = default_size(architecture)
    if not wishes.max_size and (limits.max_width, limits.max_height) != (width, height):
        notes.append(f"To fit, the size is limited to {_max_size(plan)}, and not the usual {width}x{height}.")
        on_torch = plan.wishing(engine=TORCH)
        if precision != "int8" and on_torch.fits and on_torch.layout.limits.max_area > limits.max_area:
            notes.append(f"With --engine torch it would be {_max_size(on_torch)}.")
    if not wishes.max_batch and limits.max_batch < DEFAULT_MAX_BATCH:
        notes.append(f"To fit, the batch is limited to {limits.max_batch}, and not the usual {DEFAULT_MAX_BATCH}.")
    if limits.vae_tile and not wishes.vae_tile:
        notes.append(f"To fit, a picture with a side over {limits.vae_tile} px is tiled, which changes it slightly.")
    moved = [graph for graph, engine in layout.engines.items() if engine != wishes.engine]
    if moved := [graph for graph in moved if graph not in wishes.on_torch]:
        notes.append(f"To fit, PyTorch runs {', '.join(moved)}, for which {ENGINE_TITLES[wishes.engine]} needs more.")
    for graph in layout.torch_past_profiles[-1:]:
        side = layout.profiles[graph][0].max_shape.latent_width * architecture.vae_scale
        notes.append(f"PyTorch runs the VAE at sides over {side} px, where TensorRT would need far more memory.")
    if plan.on_gpu and precision != "fp32" and layout.precisions["vae_decoder"] == "fp32":
        notes.append("The VAE is in fp32, since it overflows in fp16. One that was mended for it (--vae) needs less.")
    return notes


def explain_shortfall(plan: MemoryPlan) -> str:
    """With what would fit."""
    asked = f"With this {' and '.join(plan.flags)} it" if plan.flags else "It"
    where = "on the GPU" if plan.on_gpu else "to serve"
    problem = f"{asked} needs at least {gigabytes(plan.need)} {where}, which does not fit in {_describe_budget(plan)}"
    return f"{problem}; {_what_would_fit(plan)}"


def _what_would_fit(plan: MemoryPlan) -> str:
    for flags in (*([flag] for flag in plan.flags), plan.flags):
        freer = plan.without(flags)
        if flags and freer.fits:
            fitting = _describe_limits(freer)
            if "--engine" in flags:
                fitting += f", on {ENGINE_TITLES[freer.layout.engines[plan.sizes.architecture.denoisers[0]]]}"
            return f"leave out {' and '.join(flags)} for what does: {fitting}"
    others = plan.budget.others
    if others and replace(plan, budget=plan.budget._replace(others={})).fits:
        return f"pass another --repository, or first export {' and '.join(others)} again with smaller limits"
    in_fp16 = plan.wishing(precisions=dict.fromkeys(plan.wishes.precisions, "fp16"))
    if plan.on_gpu and set(plan.wishes.precisions.values()) == {"fp32"} and in_fp16.fits:
        return "leave out --precision fp32, since it fits in fp16"
    least = math.ceil((plan.need + sum(others.values())) / (1 - MARGIN) / 1e8) * 1e8
    return f"it takes {gigabytes(least)} in all, or a smaller model"


def _max_size(plan: MemoryPlan) -> str:
    return f"{plan.layout.limits.max_width}x{plan.layout.limits.max_height}"


def _describe_budget(plan: MemoryPlan) -> str:
    budget = plan.budget
    less = [f"a margin of {MARGIN:.0%}", *(f"{gigabytes(size)} for {name}" for name, size in budget.others.items())]
    return f"{gigabytes(budget.total)} ({budget.origin}), less {' and '.join(less)}"


def _describe_limits(plan: MemoryPlan) -> str:
    layout, architecture = plan.layout, plan.sizes.architecture
    words = f"up to {_max_size(plan)}, batch {layout.limits.max_batch}"
    if layout.profiles and layout.limits.max_batch > 1:
        side = layout.profiles[architecture.denoisers[0]][-1].max_shape.latent_width * architecture.vae_scale
        words += f" at sides up to {side} px"
    if layout.limits.vae_tile:
        words += f", VAE tiles of {layout.limits.vae_tile} px"
    return words
