"""Lists the layers that a request's LoRAs can change, for a pipeline that is exported with `--lora-rank`."""

from collections import defaultdict

from torch import nn

from ...pipeline.loras.layout import LoraLayout
from ...pipeline.models.architecture import Architecture
from ..settings import ExportSettings
from ..sources.source import Source
from ..sources.transformer_loading import empty_component_of


def describe_lora_layout(source: Source, architecture: Architecture, settings: ExportSettings) -> LoraLayout:
    """Gives every linear layer and convolution a place, in the components that LoRAs are trained for."""
    inputs: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for component in source.components:
        for name, layer in empty_component_of(source, component).named_modules(prefix=component):
            if isinstance(layer, nn.Linear | nn.Conv2d) and (holder := architecture.lora_input_for(component, name)):
                inputs[holder][name] = list(layer.weight.shape)
    # In order, so that the same model always has the same layout.
    ordered = {holder: dict(sorted(inputs[holder].items())) for holder in sorted(inputs)}
    is_half = settings.target.on_gpu and settings.precision != "fp32"
    return LoraLayout(settings.lora_rank, "float16" if is_half else "float32", ordered)
