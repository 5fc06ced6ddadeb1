"""Which files are asked of the hub. A folder stands in for it."""

import errno
import os
import shutil

import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from tests.runner.support import shard

MODEL = "owner/name"


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as `MODEL`, and raises `failure`, if set, for any file not yet cached."""
    (snapshot := tmp_path / "snapshot").mkdir()

    class Hub:
        failure = None

        def download(self, model, name, revision=None):
            if (snapshot / name).exists():
                return
            if self.failure:
                raise self.failure
            if not (folder / name).exists():
                raise errors.EntryNotFoundError(name)
            shutil.copy(folder / name, snapshot)

        def snapshot_download(self, model, allow_patterns, tqdm_class):
            for name in filter_repo_objects(os.listdir(folder), allow_patterns=allow_patterns):
                self.download(model, name)
            return snapshot

    hub = Hub()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


@pytest.mark.parametrize("sharded", [False, True])
def test_a_downloaded_model_needs_no_network(hub, folder, assert_same, sharded):
    if sharded:
        shard(folder)
    assert_same(MODEL)
    hub.failure = errors.LocalEntryNotFoundError("offline")
    assert_same(MODEL)


def test_a_single_file_beside_a_stale_index(hub, folder, original, assert_same):
    for file in shard(folder):
        file.unlink()
    shutil.copy(original / "model.safetensors", folder)
    assert_same(MODEL)


def test_full_disk(hub, assert_refused):
    hub.failure = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert_refused(MODEL, "No space left on device", "HF_HUB_CACHE")
