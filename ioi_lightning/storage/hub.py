"""Downloads from the Hugging Face Hub. Every failure becomes an ``InputError``."""

import errno
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ioi_lightning.errors import InputError

_STORAGE_ERRORS = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is exceeded",
    errno.EACCES: "permission is denied",
    errno.EROFS: "the file system is read-only",
}

_resolved_commits: dict[str, str] = {}
_pinned_commits: dict[str, str] = {}


def get_resolved_commits() -> dict[str, str]:
    """Return the commit that each branch or tag pointed to when this process read it."""
    return dict(_resolved_commits)


@contextmanager
def pin_commits(commits: Mapping[str, str]) -> Iterator[None]:
    """Read the ``commits`` that another process resolved, even if their branches have advanced since."""
    _pinned_commits.update(commits)
    try:
        yield
    finally:
        _pinned_commits.clear()


def _format_reference(repo_id: str, kind: str = "model", revision: str | None = None) -> str:
    return f"{kind} {repo_id}@{revision or 'main'}"


def is_hub_id(name: str) -> bool:
    """Return whether ``name`` has the form owner/name or owner/name@revision, and is not an existing path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", name)) and not Path(name).exists()


def download_snapshot(
    repo_id: str, patterns: Sequence[str] | None = None, kind: str = "model", revision: str | None = None
) -> Path:
    """Download the files that match ``patterns``, and return their directory, whose name is the commit.

    Args:
        repo_id: owner/name, optionally followed by ``@`` and a branch, tag or commit.
        kind: "model" or "dataset".
        revision: Takes precedence over a revision in ``repo_id``.
    """
    from huggingface_hub import constants, snapshot_download

    repo_id, _, named_revision = repo_id.partition("@")
    revision = revision or named_revision or None
    reference = _format_reference(repo_id, kind, revision)
    try:
        location = snapshot_download(
            repo_id,
            repo_type=kind,
            revision=_pinned_commits.get(reference, revision),
            allow_patterns=None if patterns is None else list(patterns),
            local_files_only=constants.HF_HUB_OFFLINE,  # or the client may list a commit's files while offline
        )
    except Exception as error:  # the client's errors share no base class
        raise _make_download_error(repo_id, kind, error) from None
    directory = Path(location)
    _resolved_commits[reference] = directory.name
    return directory


def download_file(repo_id: str, filename: str) -> Path:
    """Return the local path of one file of a model. No request is made if it is already downloaded."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    reference = _format_reference(repo_id)
    revision = _pinned_commits.get(reference)
    cached_path = try_to_load_from_cache(repo_id, filename, revision=revision)
    try:
        path = Path(
            cached_path if isinstance(cached_path, str) else hf_hub_download(repo_id, filename, revision=revision)
        )
    except Exception as error:
        raise _make_download_error(repo_id, "model", error) from None
    _resolved_commits[reference] = path.parents[filename.count("/")].name
    return path


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _describe_storage_error(error: BaseException) -> str | None:
    """Return the reason if ``error`` is a local write failure. The Xet client gives its errno only in the message."""
    for code, reason in _STORAGE_ERRORS.items():
        if getattr(error, "errno", None) == code or f"(os error {code})" in str(error):
            return reason
    return None


def _make_download_error(repo_id: str, kind: str, error: Exception) -> InputError:
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    for cause in _iter_causes(error):
        if isinstance(cause, GatedRepoError):
            return InputError(
                f"The {kind} '{repo_id}' is gated. Accept its terms on its Hugging Face page, and then run "
                "'hf auth login' or set HF_TOKEN."
            )
        if isinstance(cause, RevisionNotFoundError):
            return InputError(f"The {kind} '{repo_id}' has no such revision. Check the branch, tag or commit after @.")
        if reason := _describe_storage_error(cause):
            return InputError(
                f"The {kind} '{repo_id}' cannot be written to {constants.HF_HUB_CACHE}: {reason}. Correct that, or set "
                "HF_HOME to another directory."
            )
    if constants.HF_HUB_OFFLINE and _pinned_commits:
        return InputError(
            f"The {kind} '{repo_id}' is not in {constants.HF_HUB_CACHE} on this node, and jobs download nothing. Set "
            "HF_HOME to a directory that all nodes share, and run the command again."
        )
    return InputError(
        f"'{repo_id}' is not a local directory, and the {kind} could not be fetched from Hugging Face "
        f"({type(error).__name__}). Check the name and the network, or download it elsewhere and copy it here."
    )
