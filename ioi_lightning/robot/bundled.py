"""URDFs that can be selected by name. The robot arms come from the package example-robot-data."""

from importlib.metadata import distribution
from pathlib import Path

ROBOTS = {"panda": "panda_description/urdf/panda.urdf", "so101": "so_arm_description/urdf/so101.urdf"}
GRIPPERS = {"robotiq_2f85": Path(__file__).parent / "urdfs" / "robotiq_2f85.urdf"}


def get_example_robots_directory() -> Path:
    """Return the directory that contains the robot descriptions of example-robot-data."""
    return Path(str(distribution("example-robot-data").locate_file("cmeel.prefix/share/example-robot-data/robots")))


def find_urdf(name: str, base_directory: Path = Path()) -> Path:
    """Return the URDF of the bundled robot or gripper ``name``, or else ``name`` relative to ``base_directory``."""
    if name in GRIPPERS:
        return GRIPPERS[name]
    if name in ROBOTS:
        return get_example_robots_directory() / ROBOTS[name]
    return base_directory / Path(name).expanduser()


def get_bundled_name(urdf: Path) -> str | None:
    """Return the name that ``find_urdf`` resolves to ``urdf``, or None if the file is not bundled."""
    return next((name for name in (*ROBOTS, *GRIPPERS) if find_urdf(name) == urdf), None)
