"""Property tests of split assignment, on synthetic episodes whose content is an integer."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.splits.assignment import assign_splits
from ioi_lightning.data.splits.manifest import SPLIT_NAMES
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint
from ioi_lightning.recordings.provenance import Provenance
from ioi_lightning.recordings.source import EpisodeDigests, EpisodeInfo
from tests.helpers import make_smoke_plan

ROBOT = SimpleNamespace(joint_names=["j"], held_joints={}, robot=SimpleNamespace(fingerprint=""))


def make_source(contents, name="day", declared=None, task_count=4):
    """Return a stub source. Each of ``contents`` is an integer, or a pair of them for the signals and the frames."""
    pairs = [content if isinstance(content, tuple) else (content, content) for content in contents]
    episodes = [
        EpisodeInfo(f"{name}{index}", str(signals % task_count), "", (declared or {}).get(index), 40 + signals % 50)
        for index, (signals, _) in enumerate(pairs)
    ]
    digests = [EpisodeDigests(f"m{signals}", f"p{frames}", f"c{signals} {frames}") for signals, frames in pairs]
    return SimpleNamespace(
        name=name,
        episodes=episodes,
        digests=digests,
        fingerprints=[EpisodeFingerprint(name="", signals=digest.signals, frames=digest.frames) for digest in digests],
        provenance=Provenance(),
        embodiment=ROBOT,
        cameras=("c",),
        calibrated=False,
        workspace=None,
        notes=[],
    )


def build_clip_index(*sources, test_sources=(), previous_manifests=(), stored=None, **settings):
    source = ConcatSource(sources, test_sources)
    data = DataSettings(path="data", **settings)
    return ClipIndex(source, stored or assign_splits(source, data, previous_manifests), data)


def get_assignment(clip_index):
    """Return the split of content episode, by its content."""
    splits = {}
    for split, segments in clip_index.segments.items():
        splits |= {clip_index.source.digests[segment.episode].content: split for segment in segments}
    return splits


def collect_frames(clip_index, split):
    """Return (episode content, frame index) for every frame in the clips of ``split``."""
    frames = set()
    for episode, clip_start in clip_index.get_clips(split).table.tolist():
        content = clip_index.source.digests[episode].content
        frames.update((content, index) for index in range(clip_start, clip_start + 9))
    return frames


def sample_contents(rng, count):
    return rng.choice(10**6, count, replace=False).tolist()


@pytest.mark.parametrize("seed", range(30))
def test_splits_are_nonempty_and_disjoint(seed):
    rng = np.random.default_rng(seed)
    by_time = seed % 3 == 0
    sources = [make_source(sample_contents(rng, rng.integers(3, 15)), name) for name in "ab"[: 1 + seed % 2]]
    clip_index = build_clip_index(*sources, split={"by_time": by_time}, clip_stride=int(rng.integers(1, 9)))
    frame_sets = [collect_frames(clip_index, split) for split in SPLIT_NAMES]
    frame_sets = frame_sets if by_time else [{content for content, _ in frames} for frames in frame_sets]
    assert all(frame_sets) and sum(map(len, frame_sets)) == len(set().union(*frame_sets))


@pytest.mark.parametrize("seed", range(20))
def test_clips_do_not_depend_on_episode_names_or_order(seed):
    rng = np.random.default_rng(seed)
    contents = sample_contents(rng, 20)
    before = build_clip_index(make_source(contents))
    after = build_clip_index(make_source(rng.permutation(contents).tolist(), "renamed"))
    assert [before.compute_digest(split) for split in SPLIT_NAMES] == [
        after.compute_digest(split) for split in SPLIT_NAMES
    ]


@pytest.mark.parametrize("seed", range(30))
def test_dataset_growth_preserves_training_episodes_and_previous_splits(seed):
    rng = np.random.default_rng(seed)
    contents = sample_contents(rng, 20 + rng.integers(1, 30))
    small = build_clip_index(make_source(contents[:20]))
    recomputed = get_assignment(build_clip_index(make_source(contents)))
    assert all(recomputed[content] == "train" for content, split in get_assignment(small).items() if split == "train")
    assert (
        get_assignment(build_clip_index(make_source(contents), previous_manifests=[small.split_manifest])).items()
        >= get_assignment(small).items()
    )
    assert get_assignment(build_clip_index(make_source(contents), stored=small.split_manifest)) == get_assignment(small)


def test_split_fractions_hold_on_average_and_each_recording_is_tested():
    counts = Counter(get_assignment(build_clip_index(make_source(range(3000)))).values())
    assert (counts["test"] / 3000, counts["validation"] / 3000) == pytest.approx((0.12, 0.06), abs=0.015)
    for seed in range(20):
        contents = sample_contents(np.random.default_rng(seed), 12)
        clip_index = build_clip_index(make_source(contents[:8], "a"), make_source(contents[8:], "b"))
        tested = Counter(
            clip_index.source.episodes[segment.episode].recording for segment in clip_index.segments["test"]
        )
        assert tested["a"] >= 2 and tested["b"] >= 1


@pytest.mark.parametrize("seed", range(20))
def test_duplicates_are_in_the_same_split(seed):
    """Covers exact copies, re-encoded videos and re-saved joints."""
    originals = sample_contents(np.random.default_rng(seed), 12)
    copies = [
        *originals[:4],
        *((content, -1 - content) for content in originals[4:8]),
        *((content + 10**7, content) for content in originals[8:]),
    ]
    clip_index = build_clip_index(
        make_source(originals, "a"), make_source(copies, "b", declared={0: "test", 5: "test"})
    )
    splits_by_original = {}
    for split in SPLIT_NAMES:
        for segment in clip_index.segments[split]:
            splits_by_original.setdefault(originals[segment.episode % 12], set()).add(split)
    assert all(len(splits) == 1 for splits in splits_by_original.values()) and len(get_assignment(clip_index)) == 20
    assert len(set(clip_index.duplicate_groups)) == 12 and "4 episode(s) repeat others" in clip_index.notes[0]


def test_one_trajectory_replayed_in_many_scenes_is_not_a_duplicate():
    assert set(get_assignment(build_clip_index(make_source([(7, scene) for scene in range(10)]))).values()) == set(
        SPLIT_NAMES
    )


def test_test_data_replaces_the_test_split_and_excludes_training_episodes():
    baseline = build_clip_index(make_source(range(20)))
    training_episode = next(segment.episode for segment in baseline.segments["train"])
    clip_index = build_clip_index(
        make_source(range(20)), test_sources=[make_source([100, 101, 101, (training_episode, 555)], "later")]
    )
    assert clip_index.split_manifest.compute_digest("train") == baseline.split_manifest.compute_digest("train")
    assert {content for content, _ in collect_frames(clip_index, "test")} == {"c100 100", "c101 101"}
    assert "later3" in clip_index.notes[0]
    with pytest.raises(InputError, match="Every episode of --test-data"):
        build_clip_index(make_source(range(20)), test_sources=[make_source([training_episode], "later")])


def test_declared_validation_episodes_become_the_test_split():
    clip_index = build_clip_index(make_source(range(10), declared=dict.fromkeys(range(3), "validation")))
    assert {segment.episode for segment in clip_index.segments["test"]} == {0, 1, 2}


def test_test_clips_are_stratified_by_task_and_test_tasks_are_held_out():
    def count_tasks(clip_index, split):
        return Counter(clip_index.source.episodes[episode].task for episode in clip_index.get_clips(split).table[:, 0])

    simulated = make_smoke_plan(changes={"data.sim.episodes": 400, "data.test_clips": 64}).clip_index
    assert list(count_tasks(simulated, "test").values()) == [8] * 8
    clip_index = build_clip_index(make_source(range(80), task_count=8), split={"test_tasks": ["1", "5"]})
    assert set(count_tasks(clip_index, "test")) == {"1", "5"}
    assert not {"1", "5"} & {*count_tasks(clip_index, "train"), *count_tasks(clip_index, "validation")}
