"""Hub revisions, the commits that jobs read from the local cache, and download errors."""

import errno
import shutil
from unittest.mock import MagicMock

import pytest
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

from experiments.config import resolve_paths
from ioi_lightning import InputError
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.storage import hub


def test_pinned_commit_is_read_offline_after_the_branch_has_moved(wan21, wan22, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_resolved_commits", {})
    repository = tmp_path / "models--lab--wan"
    old_snapshot = shutil.copytree(wan21, repository / "snapshots" / ("a" * 40))
    new_snapshot = shutil.copytree(wan22, repository / "snapshots" / ("b" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old_snapshot.name)
    BackboneSource("lab/wan").download_all()
    commits = hub.get_resolved_commits()
    (repository / "refs/main").write_text(new_snapshot.name)
    with hub.pin_commits(commits):
        assert BackboneSource("lab/wan").fingerprint == BackboneSource(str(wan21)).fingerprint
        assert hub.download_file("lab/wan", "vae/config.json") == old_snapshot / "vae/config.json"
        with pytest.raises(InputError, match="HF_HOME to a directory that all nodes share"):
            BackboneSource("lab/other")
    assert BackboneSource("lab/wan").directory == new_snapshot


def test_revision_follows_the_hub_id(wan21, wan22, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_resolved_commits", {})
    repository = tmp_path / "models--lab--wan"
    (repository / "refs/diffusers").mkdir(parents=True)
    for branch, directory, commit in [("main", wan21, "a" * 40), ("diffusers/v2.2", wan22, "b" * 40)]:
        shutil.copytree(directory, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    name = resolve_paths({"backbone.pretrained": "lab/wan@diffusers/v2.2"}, tmp_path)["backbone.pretrained"]
    assert BackboneSource(name).fingerprint == BackboneSource(str(wan22)).fingerprint
    assert hub.get_resolved_commits()["model lab/wan@diffusers/v2.2"] == "b" * 40


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "the disk is full"),
        (RuntimeError(f"IO Error: Disk quota exceeded (os error {errno.EDQUOT})"), "quota is exceeded"),
        (GatedRepoError("401", response=MagicMock()), "is gated"),
        (RevisionNotFoundError("404", response=MagicMock()), "no such revision"),
        (ConnectionError(), "Check the name and the network"),
    ],
)
def test_download_error_names_its_cause(monkeypatch, cause, message):
    def fail_download(*args, **kwargs):
        raise LookupError from cause

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail_download)
    with pytest.raises(InputError, match=message):
        hub.download_snapshot("lab/wan")
