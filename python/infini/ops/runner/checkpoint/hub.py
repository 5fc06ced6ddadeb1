"""Finds a model's files, on disk or through the Hugging Face hub."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from infini.ops.runner.errors import RunnerError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class _NoProgress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


@contextmanager
def _hub(model: str) -> Iterator[Any]:
    import huggingface_hub
    from huggingface_hub import errors

    # Its warnings about retries would bury our one line.
    huggingface_hub.logging.set_verbosity_error()
    try:
        yield huggingface_hub
    except errors.GatedRepoError as error:
        remedy = "accept its licence on the hub, then run `hf auth login`"
        raise RunnerError(f"{model} is a gated model: {remedy}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise RunnerError(f"{model} is neither a folder nor a model on the hub") from error
    except Exception as error:  # Its HTTP client's errors share no base class with its own.
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise RunnerError(
                f"cannot save {model} in {huggingface_hub.constants.HF_HUB_CACHE} "
                f"({error.strerror}): HF_HUB_CACHE names another folder"
            ) from error
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise RunnerError(
            f"{model} is not a folder here and cannot be downloaded ({cause}): "
            "check the name and the network"
        ) from error


class ModelFiles:
    """`model` is a folder, or `owner/name` on the hub if no such path exists."""

    def __init__(self, model: str, small_files: list[str]) -> None:
        """Afterwards `folder` has those of `small_files` that the model has."""
        self._model = model
        self.folder = Path(os.path.expanduser(model))
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", model, re.ASCII) is not None
        self._on_hub = is_hub_name and not self.folder.exists()
        if self._on_hub:
            with _hub(model) as hub:
                self.folder = Path(
                    hub.snapshot_download(model, allow_patterns=small_files, tqdm_class=_NoProgress)
                )
        elif not self.folder.is_dir():
            cause = "is a file; give its folder" if self.folder.exists() else "does not exist"
            raise RunnerError(f"the model folder {model!r} {cause}")

    def local_names(self) -> list[str]:
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob("*")]

    def all_names(self) -> list[str]:
        if not self._on_hub:
            return self.local_names()
        with _hub(self._model) as hub:
            return list(hub.list_repo_files(self._model, revision=self.folder.name))

    def fetch(self, name: str) -> Path:
        """The path of a large file, downloaded if need be. It may not exist."""
        if self._on_hub:
            with _hub(self._model) as hub:
                try:
                    # A snapshot's folder is named after its commit.
                    hub.hf_hub_download(self._model, name, revision=self.folder.name)
                except hub.errors.EntryNotFoundError as error:
                    if isinstance(error, hub.errors.LocalEntryNotFoundError):
                        raise  # The hub was out of reach, which says nothing of the file.
        return self.folder / name
