import os

import pytest

from ioi_lightning.storage import cache


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IOI_CACHE", str(tmp_path))


def test_the_cache_can_be_seen_and_cleared_and_other_files_are_left(tmp_path, invoke_cli):
    cache.get_or_build(
        "latents", cache.compute_digest(1), lambda directory: (directory / "x").write_bytes(bytes(2_500_000))
    )
    (tmp_path / "latents/thesis").mkdir()
    assert "2.5" in invoke_cli("cache")[1]
    assert "Removed 1 entries" in invoke_cli("cache", "clear", "latents")[1]
    assert [path.name for path in (tmp_path / "latents").iterdir() if path.is_dir()] == ["thesis"]


@pytest.mark.parametrize(
    ("name", "content", "builds"),
    [("x", b"ab", 2), ("x", b"abd", 2), ("x", None, 2), ("complete", b"{", 2), ("x", b"abc", 1)],
    ids=["truncated", "altered", "deleted", "damaged checksums", "only touched"],
)
def test_a_damaged_entry_is_rebuilt(name, content, builds):
    build_calls = []

    def build(directory):
        build_calls.append((directory / "x").write_bytes(b"abc"))

    file = cache.get_or_build("latents", "key", build) / name
    mtime_ns = file.stat().st_mtime_ns
    file.unlink()
    if content:
        file.write_bytes(content)
        os.utime(file, ns=(mtime_ns + 10**9, mtime_ns + 10**9))
    assert (cache.get_or_build("latents", "key", build) / "x").read_bytes() == b"abc" and len(build_calls) == builds


def test_a_damaged_memo_of_digests_is_ignored(tmp_path):
    (file := tmp_path / "file").write_text("content")
    expected = cache.digest_files([file])
    for memo in tmp_path.glob("digests/*/*"):
        memo.write_text("[1, 2")
    assert cache.digest_files([file]) == expected
