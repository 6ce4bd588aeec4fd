"""WebUI's fields and options for what this server doesn't do, with the values at which each asks for nothing."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import bad_request

# Each name's do-nothing values. None is one for all of them.
DoNothingValues = Mapping[str, tuple[Any, ...]]

# These are both fields of a request and options.
_SAMPLING: DoNothingValues = {
    "tiling": (False,),
    "s_churn": (0,),
    "s_noise": (1,),
    "s_min_uncond": (0,),
    "initial_noise_multiplier": (1,),
    "token_merging_ratio": (0,),
    "token_merging_ratio_hr": (0,),
}
FIELDS: DoNothingValues = {
    **_SAMPLING,
    "styles": ([],),
    "subseed_strength": (0,),
    "seed_resize_from_h": (0, -1),
    "seed_resize_from_w": (0, -1),
    "restore_faces": (False,),
    "refiner_checkpoint": ("", "None"),
    "disable_extra_networks": (False,),
    "firstpass_image": ("",),
    "firstphase_width": (0,),
    "firstphase_height": (0,),
    "mask_round": (True,),
    "latent_mask": ("",),
    "script_name": ("",),
    "infotext": ("",),
}
# These matter only with `enable_hr`.
SECOND_PASS_FIELDS: DoNothingValues = {
    "hr_checkpoint_name": ("", "Use same checkpoint"),
    "hr_sampler_name": ("", "Use same sampler"),
    "hr_scheduler": ("", "Use same scheduler"),
    "hr_prompt": ("",),
    "hr_negative_prompt": ("",),
    "hr_additional_modules": ([], ["Use same choices"]),
}
OPTIONS: DoNothingValues = {
    **_SAMPLING,
    "sd_vae": ("Automatic", "None"),
    "sd_hypernetwork": ("None",),
    "samples_format": ("png",),
    "enable_pnginfo": (True,),
    "samples_save": (False,),
    "grid_save": (False,),
    "return_grid": (False,),
    "face_restoration": (False,),
    "eta_noise_seed_delta": (0,),
    "randn_source": ("CPU",),
    "emphasis": ("Original",),
    "inpainting_mask_weight": (1,),
    "img2img_color_correction": (False,),
    "img2img_fix_steps": (False,),
}


def is_empty(value: object) -> bool:
    """For a name that isn't known here, such as one of a fork of WebUI, only an empty value surely does nothing."""
    return value in (None, False, "", [], {})


def reject_unsupported(given: Mapping[str, Any], table: DoNothingValues) -> None:
    for name, values in table.items():
        if given.get(name) not in (None, *values):
            message = f"{name} asks for what this server doesn't do; send {json.dumps(values[0])}, or leave it out"
            raise bad_request(message, name)


def reject_scripts(scripts: Mapping[str, Any]) -> None:
    """Takes `alwayson_scripts`. Clients name the scripts that are switched off too."""
    for name, script in scripts.items():
        if not _is_switched_off(script.get("args") if isinstance(script, dict) else script):
            message = f"alwayson_scripts has {name[:60]!r} switched on, and this server runs no scripts"
            raise bad_request(message, "alwayson_scripts")


def _is_switched_off(arguments: object) -> bool:
    """Most scripts take a switch as their first argument. ControlNet takes units, each with a switch of its own."""
    if not isinstance(arguments, list) or not arguments:
        return is_empty(arguments)
    return arguments[0] is False or all(isinstance(unit, dict) and unit.get("enabled") is False for unit in arguments)
