"""Writes small datasets in each format. Frame k of episode e has the color (10 k, 200, 50 e), which tests read back."""

import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ioi_lightning.media.video import write_mp4

EPISODE_LENGTH = 20
EPISODE_COUNT = 4
PANDA_JOINT_NAMES = [f"panda_joint{number}" for number in range(1, 8)] + ["panda_finger_joint1"]
SO101_JOINT_NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
HEAD_INTRINSICS = np.array([[358.6422, 0, 160], [0, 358.6422, 120], [0, 0, 1]])
HEAD_EXTRINSICS = np.array([[1, 0, 0, 0.032], [0, -0.8, -0.6, 0.45], [0, 0.6, -0.8, 1.35], [0, 0, 0, 1]])
_HEAD_POSE_IN_OPENGL = [[1, 0, 0, -0.032], [0, 0.8, -0.6, -0.45], [0, 0.6, 0.8, 1.35], [0, 0, 0, 1]]


def make_frames(episode, size=(48, 64), length=EPISODE_LENGTH):
    return np.array([np.full((*size, 3), (10 * index, 200, 50 * episode)) for index in range(length)], np.uint8)


def make_numbered_frames(numbers):
    """Return frames (T, 16, 64, 3) that encode ``numbers`` as 8 black or white bars, which survive compression."""
    bits = (np.asarray(numbers)[:, None] >> np.arange(8)) & 1
    bars = (255 * bits).repeat(8, 1)
    return np.broadcast_to(bars[:, None, :, None], (len(bits), 16, 64, 3)).astype(np.uint8)


def decode_frame_number(frame):
    bits = frame[8, 4::8, 0] > 127
    return int(bits @ (1 << np.arange(8)))


def make_panda_joints(episode):
    home = np.array([0, -0.3, 0, -2, 0, 1.8, 0.7, 0.02])
    direction = np.array([1, 1, 0, 1, 0, -1, 1, 0.04])
    return home + np.linspace(0, 1, EPISODE_LENGTH)[:, None] * (0.1 + 0.1 * episode) * direction


def make_so101_degrees(episode):
    return np.linspace(0, 10 + 10 * episode, EPISODE_LENGTH)[:, None] * np.array([1, -1, 1, 0.5, -1, 2])


def write_video(path, images, fps=30, ticks=None, codec="libx264", options=None, display=None, container=None):
    """Encode ``images``, with frame k at the time ``ticks[k] / fps``.

    Args:
        options: Encoder options.
        display: The rotation in degrees and the horizontal flip of the display matrix.
        container: Muxer options.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if ticks is None:
        ticks = range(len(images))
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(codec, fps, options=options)
        stream.cctx.height, stream.cctx.width = images.shape[1:3]
        if display:
            stream.set_display_rotation(display[0], hflip=display[1])
        for tick, image in zip(ticks, images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = int(tick)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def write_plain_files(root):
    """Write one MP4 per episode, with a CSV file for even episodes and an NPZ file for odd ones."""
    for episode in range(EPISODE_COUNT):
        write_mp4(root / f"take{episode}.mp4", make_frames(episode), 10)
        joints = make_panda_joints(episode)
        if episode % 2:
            np.savez(root / f"take{episode}.npz", joints=joints[:, ::-1], joint_names=PANDA_JOINT_NAMES[::-1])
        else:
            header = ",".join(PANDA_JOINT_NAMES)
            np.savetxt(root / f"take{episode}.csv", joints, delimiter=",", header=header, comments="")
    return root


def write_droid(root, with_joints=True):
    """Write the DROID variant with one row per frame, and videos that are one frame longer than their rows."""
    from scipy.spatial.transform import Rotation

    from ioi_lightning import Robot
    from ioi_lightning.robot.bundled import find_urdf

    (root / "annotation/train").mkdir(parents=True)
    robot = Robot.from_urdf(find_urdf("panda"))
    for episode in range(EPISODE_COUNT):
        joints = make_panda_joints(episode)
        flange_poses = robot.link_poses(joints)["panda_link8"].numpy()
        euler_angles = Rotation.from_matrix(flange_poses[:, :3, :3]).as_euler("xyz")
        gripper_closure = 1 - joints[:, 7] / 0.04
        states = np.column_stack([flange_poses[:, :3, 3], euler_angles, gripper_closure])
        video_path = f"videos/train/{episode}/0.mp4"
        annotation = {"texts": ["x"], "videos": [{"video_path": video_path}], "states": states.tolist()}
        if with_joints:
            annotation["joints"] = np.column_stack([joints[:, :7], gripper_closure]).tolist()
        (root / f"annotation/train/{episode}.json").write_text(json.dumps(annotation))
        write_mp4(root / video_path, make_frames(episode, length=EPISODE_LENGTH + 1), 5)
    return root


def _encode_image(frame, image_format="JPEG", **options):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, image_format, **options)
    return buffer.getvalue()


def write_robotwin(root, layout, arm_joint_count=6):
    """Write RoboTwin episodes in the ``layout`` of 2025 or 2026. The latter mixes tagged RGB and untagged BGR JPEGs."""
    home = [0, 0.2, 0, -2.6, 0, 2.9, 0.8] if arm_joint_count == 7 else [0] * 6
    gripper = np.linspace(1, 0, EPISODE_LENGTH)
    for episode in range(EPISODE_COUNT):
        path = root / "click_bell/demo_clean/data" / f"episode{episode * 4}.hdf5"
        path.parent.mkdir(parents=True, exist_ok=True)
        joints = np.add(home, np.linspace(0, 0.2 + 0.1 * episode, EPISODE_LENGTH)[:, None])
        jpegs = []
        for index, frame in enumerate(make_frames(episode, (240, 320))):
            is_tagged = layout == 2026 and index % 2
            jpegs.append(_encode_image(frame, comment=b"XPL-RGB1") if is_tagged else _encode_image(frame[..., ::-1]))
        with h5py.File(path, "w") as file:
            if layout == 2025:
                for side in ("left", "right"):
                    file[f"joint_action/{side}_arm"] = joints
                    file[f"joint_action/{side}_gripper"] = gripper
                if episode == 0:
                    file.create_group("endpose")
                else:
                    file.create_dataset("endpose", (EPISODE_LENGTH, 14), float)
                file["observation/front_camera/rgb"] = np.array(jpegs[::-1])
                file["observation/head_camera/rgb"] = np.array(jpegs)
                file["observation/head_camera/intrinsic_cv"] = np.tile(HEAD_INTRINSICS, (EPISODE_LENGTH, 1, 1))
                file["observation/head_camera/extrinsic_cv"] = np.tile(HEAD_EXTRINSICS[:3], (EPISODE_LENGTH, 1, 1))
            else:
                for side in ("left", "right"):
                    file[f"state/{side}_arm_joint_states"] = joints
                    file[f"state/{side}_ee_joint_states"] = gripper[:, None]
                file["instructions"] = '["Ring it"]'
                file["vision/cam_head/colors"] = np.array(jpegs)
                file["vision/cam_head/intrinsic_matrix"] = HEAD_INTRINSICS
                file["vision/cam_head/extrinsics_matrix"] = np.tile(_HEAD_POSE_IN_OPENGL, (EPISODE_LENGTH, 1, 1))
    return root


def write_hdf5_demos(root, libero):
    """Write a LIBERO file, whose frames are upside down, or a robomimic file."""
    with h5py.File(root / "lift_demo.hdf5", "w") as file:
        demos = file.create_group("data")
        demos.attrs["env_args"] = json.dumps({"env_kwargs": {"robots": ["Panda"]}})
        if libero:
            demos.attrs.update(macros_image_convention="opengl", problem_info='{"language_instruction": "lift it"}')
            image_key, joint_key, gripper_key = "agentview_rgb", "joint_states", "gripper_states"
        else:
            image_key, joint_key, gripper_key = "agentview_image", "robot0_joint_pos", "robot0_gripper_qpos"
        for episode in range(EPISODE_COUNT):
            frames = make_frames(episode)
            frames[:, :4] = 255  # Marks the top edge.
            joints = make_panda_joints(episode)
            observations = demos.create_group(f"demo_{episode}/obs")
            observations[image_key] = frames[:, ::-1] if libero else frames
            observations[joint_key] = joints[:, :7]
            observations[gripper_key] = joints[:, 7:] * (1, -1)
        file["mask/valid"] = np.array([b"demo_2"])
    return root


def write_lerobot(root, version, images=False, minimal=False):
    """Write a LeRobot dataset with the inconsistencies of published ones.

    Args:
        version: "v2.1" or "v3.0".
        images: Whether frames are stored in an image column.
        minimal: Whether to omit the videos' file indices and timestamps, and the task_index column.
    """
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    is_v2 = version == "v2.1"
    tables = [_make_lerobot_table(episode, images, minimal) for episode in range(EPISODE_COUNT)]
    records = [{"episode_index": episode, "length": EPISODE_LENGTH} for episode in range(EPISODE_COUNT)]
    for episode, record in enumerate(records):
        if minimal or is_v2:
            record["tasks"] = ["=wave"]
        else:
            record["videos/front/chunk_index"] = 0
            record["videos/front/file_index"] = 0
            record["videos/front/from_timestamp"] = np.float32(episode * EPISODE_LENGTH / 30)
    write_files = _write_lerobot_v2_files if is_v2 else _write_lerobot_v3_files
    path_templates = write_files(root, tables, records)

    names = [f"{name}.pos" for name in SO101_JOINT_NAMES]
    features = {
        "observation.state": {"dtype": "float32", "shape": [6], "names": {"motors": names} if is_v2 else [names]},
        "front": {"dtype": "image" if images else "video", "shape": [3, 48, 64], "video_info": {"video.codec": "av1"}},
        "wrist": {"dtype": "video", "shape": [48, 64, 3]},
    }
    info = {"codebase_version": version, "fps": 30, "robot_type": None, **path_templates, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _make_lerobot_table(episode, images, minimal):
    columns = {
        "observation.state": make_so101_degrees(episode).tolist(),
        "episode_index": [episode] * EPISODE_LENGTH,
        "frame_index": range(EPISODE_LENGTH),
        "timestamp": np.linspace(0, 7.3, EPISODE_LENGTH),
        "annotation": [b"cos\nsystem\n(S'false'\ntR."] * EPISODE_LENGTH,  # A pickle, which must not be loaded.
    }
    if not minimal:
        columns["task_index"] = [0] * EPISODE_LENGTH
    if images:
        columns["front"] = [{"bytes": _encode_image(frame, "PNG"), "path": None} for frame in make_frames(episode)]
    return pa.table(columns)


def _write_lerobot_v2_files(root, tables, records):
    for episode, table in enumerate(tables):
        pq.write_table(table, root / f"data/chunk-000/episode_{episode:06d}.parquet")
        write_mp4(root / f"videos/chunk-000/front/episode_{episode:06d}.mp4", make_frames(episode), 30)
    record_without_files = {"episode_index": 9, "length": 5}
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, [*records, record_without_files])))
    return {
        "data_path": "data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }


def _write_lerobot_v3_files(root, tables, records):
    pq.write_table(pa.concat_tables(tables), root / "data/chunk-000/file-000.parquet")
    pq.write_table(pa.Table.from_pylist(records), root / "meta/episodes/chunk-000/file-000.parquet")
    pq.write_table(pa.table({"task_index": [0], "__index_level_0__": ["=wave"]}), root / "meta/tasks.parquet")
    frames = np.concatenate([make_frames(episode) for episode in range(EPISODE_COUNT)])
    write_mp4(root / "videos/front/chunk-000/file-000.mp4", frames, 30)
    return {
        "data_path": "data/chunk-{chunk_index:03d}/file-{episode_file:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
