"""WebUI's options, which come in a post to `options` or in a request's `override_settings`."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ...client.errors import PipelineNotFoundError
from ...client.schemas import PipelineDescription
from ..errors import bad_request
from ..http.parsing import Fields
from ..openai_api.requests import choose_pipeline
from . import unsupported
from .errors import unknown_name_error
from .fields import Name, validate

# They tune WebUI's own page, caches and files, or a feature that is refused when it is asked for.
_IGNORED_OPTIONS = {
    *("show_progress_every_n_steps", "show_progress_type", "show_progress_grid", "show_progressbar"),
    *("live_preview_refresh_period", "live_preview_content", "live_previews_image_format"),
    *("sd_checkpoint_hash", "sd_checkpoint_cache", "sd_checkpoints_limit", "sd_vae_checkpoint_cache"),
    *("jpeg_quality", "face_restoration_model", "code_former_weight", "s_tmin", "s_tmax"),
}


class Options(BaseModel):
    """Those that a caller can set."""

    # None stands for the default pipeline.
    sd_model_checkpoint: Name | None = None
    live_previews_enable: bool = False
    # It is only checked, and never kept, since it belongs to the pipeline.
    CLIP_stop_at_last_layers: int | None = None

    def to_stored(self) -> dict[str, Any]:
        """These keys are part of the store's format."""
        return {"sd_model_checkpoint": self.sd_model_checkpoint, "live_previews_enable": self.live_previews_enable}

    def changed_by(self, changes: Fields) -> "Options":
        unsupported.reject_unsupported(changes, unsupported.OPTIONS)
        known = {*Options.model_fields, *unsupported.OPTIONS, *_IGNORED_OPTIONS}
        for name, value in changes.items():
            if name not in known and not unsupported.is_empty(value):
                raise unknown_name_error(name, "is not an option that this server has; leave it out")
        values = self.to_stored()
        values |= {name: changes[name] for name in Options.model_fields if changes.get(name) is not None}
        return validate(values, Options)

    def pipeline(self, served: Mapping[str, PipelineDescription]) -> str:
        """Returns the pipeline's name. A chosen one that has since been unloaded is an error, and not another one."""
        chosen = self.sd_model_checkpoint
        if chosen is not None and chosen not in served:
            names = ", ".join(served) or "none"
            raise PipelineNotFoundError(
                f"sd_model_checkpoint {chosen[:80]!r} is not being served; choose from: {names}"
            )
        return choose_pipeline(chosen, served)

    def describe(self, served: Mapping[str, PipelineDescription]) -> dict[str, Any]:
        """Returns the body of `GET options`, all of which can be posted back."""
        return {
            **{name: values[0] for name, values in unsupported.OPTIONS.items()},
            # Even if it has been unloaded, since clients read this before they switch to another.
            "sd_model_checkpoint": self.sd_model_checkpoint or self.pipeline(served),
            "live_previews_enable": self.live_previews_enable,
        }


def exported_clip_skip(description: PipelineDescription) -> int:
    found = (re.fullmatch(r"clip skip (\d+)", adapter) for adapter in description["adapters"])
    return next((int(each[1]) for each in found if each), 1)


def check_clip_skip(name: str, asked: int | None, description: PipelineDescription) -> list[str]:
    """Clip skip is fixed at export. WebUI's default of 1 gets a warning where it differs, and any other an error."""
    exported = exported_clip_skip(description)
    # SDXL reads the second layer from the end in either case, as it does in WebUI.
    is_sdxls_own = description["family"].startswith("SDXL") and asked in (1, 2) and exported <= 2
    if asked in (None, exported) or is_sdxls_own:
        return []
    if asked == 1:
        return [f"{name} is {exported} and not 1, since the pipeline was exported so"]
    raise bad_request(f"{name} must be {exported}; another needs a pipeline exported with that --clip-skip", name)
