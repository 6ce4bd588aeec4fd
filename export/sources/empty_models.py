"""Makes models whose weights take no memory, to count their layers or to load a checkpoint into."""

from typing import Any

import torch

from .source import Config


def empty_model(model_class: Any, config: Config, attention: str = "eager") -> Any:
    """Makes a transformers or diffusers model from its config, with its weights on PyTorch's `meta` device."""
    if "Transformer" in model_class.__name__:
        # Its buffers too: SD 3.5's table of positions would take gigabytes to compute.
        with torch.device("meta"):
            return model_class.from_config(config)
    # `make bench-gpu` describes a transformer on machines that lack this library.
    from accelerate import init_empty_weights

    with init_empty_weights():
        if not hasattr(model_class, "config_class"):
            return model_class.from_config(config)
        # The attention is always named, since a config may name an attention kernel on the hub, which is code.
        return model_class(model_class.config_class.from_dict(config, attn_implementation=attention))
