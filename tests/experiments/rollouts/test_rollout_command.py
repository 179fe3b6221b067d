import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation
from skimage.metrics import peak_signal_noise_ratio

from experiments.rollouts.trajectories import read_actions
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.loading import open_model
from ioi_lightning.env.rollout import Rollout
from ioi_lightning.media.video import count_frames
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.robot.embodiment import Embodiment
from tests.helpers import make_smoke_plan, read_rows
from tests.recordings.samples import PANDA_JOINT_NAMES, make_panda_joints

pytestmark = pytest.mark.slow


def write_csv(path, values, column_names=PANDA_JOINT_NAMES):
    np.savetxt(path, values, delimiter=",", header=",".join(column_names), comments="")
    return path


def test_errors_and_exported_dataset_match_an_independent_rollout(run_cli, run_cli_expect_error, toy_run, tmp_path):
    output_directory, dataset_directory = tmp_path / "out", tmp_path / "dataset"
    flags = "--episodes", 2, "--split", "test", "--lerobot", dataset_directory
    run_cli("rollout", toy_run, "--out", output_directory, *flags)
    rows = read_rows(output_directory / "errors.csv")
    clip_index = make_smoke_plan().clip_index
    test_ids = {clip_index.source.episodes[index].id for index in clip_index.get_clips("test").table[:, 0]}
    assert len(test_ids & {row["episode"] for row in rows}) == 2
    assert (output_directory / "errors.png").exists()

    episode_index = int(rows[0]["episode"].split("/")[1])
    episode = clip_index.source.read_episode(episode_index)
    rollout = Rollout(open_model(toy_run), [InitialState(episode.frames[:1], episode.joints[:1], seed=episode_index)])
    expected_frames = np.concatenate([episode.frames[:1], rollout.extend(episode.joints[None, 1:])["frames"][0]])
    row = next(row for row in rows if (row["chunk"], row["prediction"]) == ("8", "rollout"))
    true_chunk, predicted_chunk = episode.frames[29:33], expected_frames[29:33]
    expected_psnr = np.mean([peak_signal_noise_ratio(*pair) for pair in zip(true_chunk, predicted_chunk)])
    assert float(row["psnr"]) == pytest.approx(expected_psnr, abs=1e-3)
    robot_mask = episode.labels[29:33] == 1
    expected_robot_psnr = peak_signal_noise_ratio(true_chunk[robot_mask], predicted_chunk[robot_mask])
    assert float(row["psnr_robot"]) == pytest.approx(expected_robot_psnr, abs=1e-3)

    _, recording = open_recording(str(dataset_directory))
    assert recording.format == "lerobot_v3.0"
    assert [exported.length for exported in recording.episodes] == [45, 45]
    first_exported = recording.episodes[0]
    assert np.allclose(first_exported.signals()["observation.state"], episode.joints, atol=1e-6)
    assert np.allclose(first_exported.signals()["action"][:-1], episode.joints[1:], atol=1e-6)
    exported_frames = np.stack(list(first_exported.cameras["observation.images.camera"].read(range(45))))
    assert np.abs(exported_frames.mean(-1) - expected_frames.mean(-1)).mean() < 3
    actions = np.concatenate([exported.signals()["action"] for exported in recording.episodes])
    statistics = json.loads((dataset_directory / "meta/stats.json").read_text())
    assert np.allclose(statistics["action"]["std"], actions.std(0))

    message = run_cli_expect_error("rollout", toy_run, "--out", tmp_path / "second", "--lerobot", dataset_directory)
    assert "is not an empty directory" in message


def test_frames_flag_extends_simulated_episodes(run_cli, toy_run, tmp_path):
    run_cli("rollout", toy_run, "--out", tmp_path / "out", "--frames", 70)
    assert [count_frames(path) for path in (tmp_path / "out").glob("*.mp4")] == [71]


def test_all_action_representations_give_the_same_motion(panda, tmp_path):
    embodiment = Embodiment(panda, PANDA_JOINT_NAMES, {})
    trajectory = make_panda_joints(1)
    initial_joints, expected_joints = trajectory[0], trajectory[1:]
    link_index = panda.link_names.index("panda_hand")
    expected_poses = panda.forward_kinematics(expected_joints)[:, link_index]

    reversed_csv = write_csv(tmp_path / "reversed.csv", expected_joints[:, ::-1], PANDA_JOINT_NAMES[::-1])
    assert np.allclose(read_actions(embodiment, reversed_csv, initial_joints, None), expected_joints)

    np.savez(
        tmp_path / "actions.npz",
        degrees=np.degrees(expected_joints[:, :7]),
        deltas=np.diff(trajectory[:, :7], axis=0),
        pose=np.column_stack([expected_poses[:, :3, 3], Rotation.from_matrix(expected_poses[:, :3, :3]).as_rotvec()]),
    )
    for action in (
        "{read: degrees, joints: panda_joint1..7, units: degrees}",
        "{read: deltas, joints: panda_joint1..7, units: radians, delta: true}",
        "{read: pose, link: panda_hand, units: metres, rotation: axis_angle}",
    ):
        (tmp_path / "mapping.yaml").write_text(f"actions: [{action}]")
        joints = read_actions(embodiment, tmp_path / "actions.npz", initial_joints, str(tmp_path / "mapping.yaml"))
        assert np.allclose(panda.forward_kinematics(joints)[:, link_index], expected_poses, atol=1e-4)
        assert (joints[:, 7] == initial_joints[7]).all()


def test_rollout_starts_from_an_image_and_rejects_invalid_input(run_cli, run_cli_expect_error, toy_run, tmp_path):
    joints = make_panda_joints(0)
    Image.new("RGB", (100, 80), "grey").save(tmp_path / "start.jpg")
    command = "rollout", toy_run, "--image", tmp_path / "start.jpg", "--state", ",".join(map(str, joints[0]))
    actions_path = write_csv(tmp_path / "actions.csv", joints[1:])
    run_cli(*command, "--actions", actions_path, "--out", tmp_path / "out")
    video_path = tmp_path / "out/0-start.mp4"
    assert count_frames(video_path) == len(joints)
    assert not (tmp_path / "out/errors.csv").exists()

    for flags, expected_message in [
        ([], "--actions"),
        (["--actions", write_csv(tmp_path / "b.csv", np.degrees(joints))], "degrees"),
        (["--actions", write_csv(tmp_path / "c.csv", joints[:, :7], PANDA_JOINT_NAMES[:7])], "panda_finger_joint1"),
        (["--actions", actions_path, "--state", "0,0"], "one finite value for each"),
        (["--actions", actions_path, "--out", tmp_path], "other files"),
    ]:
        assert expected_message in run_cli_expect_error(*command, "--out", tmp_path / "other", *flags)
        assert video_path.exists()
