"""Fetches from Hugging Face, with the user's own token, and only the files that are asked for."""

import re
from pathlib import Path

from ..errors import ExportError, short_cause

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def download(model: str, patterns: list[str], revision: str | None = None, fix: str = "try --model demo") -> Path:
    """Downloads the files that match `patterns` into the hub's cache, and returns their folder.

    `fix` is the advice that ends an error's message.
    """
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise ExportError(
            f"{model} is gated; accept its terms on Hugging Face, then set HF_TOKEN or run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ExportError(f"{model} has no branch, tag or commit {revision!r}; check --revision") from error
    except errors.RepositoryNotFoundError as error:
        raise ExportError(
            f"{model} is neither a folder nor a model on Hugging Face; check the spelling, set HF_TOKEN, or {fix}"
        ) from error
    except Exception as error:  # The hub's client, its HTTP library and the disk each have their own errors.
        raise ExportError(
            f"{model} could not be downloaded ({short_cause(error)}); check the network and the disk, or {fix}"
        ) from error
