"""CSV exports of ROS's JointState messages."""

import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.media.csv_table import CsvTable

ROSTOPIC_HEADER = (
    "%time,field.header.frame_id,field.name0,field.name1,field.position0,field.position1,field.velocity0\n"
)
EXPORTS = {
    "rostopic": ROSTOPIC_HEADER + "1,,elbow,wrist,0.1,-2e-1,9\n2,,wrist,elbow,0.4,0.3,9\n",
    "ros2": "1,5,base_link,elbow,wrist,0.1,-0.2,9,9,nan,nan\n2,5,base_link,wrist,elbow,0.4,0.3,9,9,nan,nan\n",
    "bagpy": "Time,name,position_0,position_1\n1,\"['elbow', 'wrist']\",0.1,-0.2\n2,\"['elbow', 'wrist']\",0.3,0.4\n",
    "lists": ("t;name;position\n1;['elbow', 'wrist'];array('d', [0.1, -0.2])\n2;['wrist', 'elbow'];(0.4, 0.3)\n"),
    "indexed": "t,name[0],name[1],position[0],position[1]\n1,elbow,wrist,0.1,-0.2\n2,elbow,wrist,0.3,0.4\n",
    "plotjuggler": (
        "__time,/joint_states/elbow/position,/joint_states/elbow/velocity,/joint_states/wrist/position\n"
        "1,0.1,9,-0.2\n2,0.3,9,0.4\n"
    ),
}


@pytest.mark.parametrize("exporter", EXPORTS)
def test_each_joint_is_a_column(tmp_path, exporter):
    (tmp_path / "joints.csv").write_text(EXPORTS[exporter])
    table = CsvTable(tmp_path / "joints.csv")
    np.testing.assert_array_equal(np.hstack([table["elbow"], table["wrist"]]), [[0.1, -0.2], [0.3, 0.4]])


@pytest.mark.parametrize("row", ["2,,finger,0.04,9", "2,,elbow,0.3,9"])
def test_message_with_other_joints_is_reported_with_its_line(tmp_path, row):
    (tmp_path / "joints.csv").write_text(f"{ROSTOPIC_HEADER}1,,elbow,wrist,0.1,-0.2,9\n{row}\n")
    with pytest.raises(InputError, match="line 3: 'elbow' is empty"):
        CsvTable(tmp_path / "joints.csv")["elbow"]
