"""Finds a model's folder, on disk or through the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

from tqdm import tqdm

from infini.ops.runner.errors import RunnerError


class _Progress(tqdm):  # type: ignore[type-arg]
    """Shows on a terminal only, and leaves nothing behind."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": None, "leave": False})


def is_hub_name(model: str) -> bool:
    """`owner/name`, unless that path exists."""
    looks_like_one = re.fullmatch(r"\w[\w.-]*/[\w.-]+", model, re.ASCII) is not None
    return looks_like_one and not Path(model).exists()


def fetch(model: str, files: list[str]) -> Path:
    """Returns the model's folder, with those of `files` that exist in it."""
    if not is_hub_name(model):
        folder = Path(model).expanduser()
        if not folder.is_dir():
            cause = "is a file; give its folder" if folder.exists() else "does not exist"
            raise RunnerError(f"the model folder {model!r} {cause}")
        return folder

    import huggingface_hub
    from huggingface_hub import errors

    # Its warnings about retries would bury our one line.
    huggingface_hub.logging.set_verbosity_error()
    try:
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=files, tqdm_class=_Progress)
        )
    except errors.GatedRepoError as error:
        remedy = "accept its licence on the hub, then run `hf auth login`"
        raise RunnerError(f"{model} is a gated model: {remedy}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise RunnerError(f"{model} is neither a folder nor a model on the hub") from error
    except Exception as error:  # Its HTTP client's errors share no base class with its own.
        cause = str(error.__cause__ or error).partition("\n")[0]
        remedy = "check the network, or give --model a folder"
        raise RunnerError(f"cannot download {model} ({cause}): {remedy}") from error
