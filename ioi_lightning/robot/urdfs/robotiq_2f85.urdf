<?xml version="1.0"?>
<!--
  A Robotiq 2F-85 on its coupling, drawn from primitives, to within a few millimetres. It points along z and opens along y.
  finger_joint1 is half of the opening, as on the Panda's hand: 0 is closed, and 0.04 is open. The linkage follows it.
-->
<robot name="robotiq_2f85">
  <material name="black"><color rgba="0.12 0.12 0.13 1"/></material>
  <material name="grey"><color rgba="0.45 0.45 0.47 1"/></material>

  <link name="robotiq_base">
    <visual>
      <origin xyz="0 0 0.022"/>
      <geometry><cylinder radius="0.0375" length="0.044"/></geometry>
      <material name="black"/>
    </visual>
    <visual>
      <origin xyz="0 0 0.063"/>
      <geometry><box size="0.06 0.08 0.042"/></geometry>
      <material name="black"/>
    </visual>
  </link>
  <link name="robotiq_opening"/>
  <joint name="finger_joint1" type="prismatic">
    <parent link="robotiq_base"/>
    <child link="robotiq_opening"/>
    <axis xyz="0 1 0"/>
    <limit lower="0" upper="0.04" effort="235" velocity="0.075"/>
  </joint>

  <link name="robotiq_left_knuckle">
    <visual>
      <origin xyz="0 0.0188 0.0215" rpy="-0.718 0 0"/>
      <geometry><box size="0.036 0.009 0.057"/></geometry>
      <material name="black"/>
    </visual>
    <visual>
      <origin xyz="0 0.0335 -0.0085" rpy="-0.13 0 0"/>
      <geometry><box size="0.022 0.04 0.013"/></geometry>
      <material name="black"/>
    </visual>
    <visual>
      <origin xyz="0 0.0525 0.013" rpy="-0.13 0 0"/>
      <geometry><box size="0.027 0.012 0.052"/></geometry>
      <material name="black"/>
    </visual>
  </link>
  <joint name="robotiq_left_knuckle_joint" type="revolute">
    <parent link="robotiq_base"/>
    <child link="robotiq_left_knuckle"/>
    <origin xyz="0 0.0127 0.0724"/>
    <axis xyz="1 0 0"/>
    <limit lower="0" upper="0.8" effort="10" velocity="2"/>
    <mimic joint="finger_joint1" multiplier="-20" offset="0.8"/>
  </joint>
  <link name="robotiq_left_finger">
    <visual>
      <origin xyz="0 0.006 0.002" rpy="-0.35 0 0"/>
      <geometry><box size="0.02 0.026 0.016"/></geometry>
      <material name="black"/>
    </visual>
    <visual>
      <origin xyz="0 -0.002 0.026"/>
      <geometry><box size="0.022 0.011 0.04"/></geometry>
      <material name="grey"/>
    </visual>
  </link>
  <joint name="robotiq_left_finger_joint" type="revolute">
    <parent link="robotiq_left_knuckle"/>
    <child link="robotiq_left_finger"/>
    <origin xyz="0 0.0376 0.043"/>
    <axis xyz="-1 0 0"/>
    <limit lower="0" upper="0.8" effort="10" velocity="2"/>
    <mimic joint="finger_joint1" multiplier="-20" offset="0.8"/>
  </joint>

  <link name="robotiq_right_knuckle">
    <visual>
      <origin xyz="0 0.0188 0.0215" rpy="-0.718 0 0"/>
      <geometry><box size="0.036 0.009 0.057"/></geometry>
      <material name="black"/>
    </visual>
    <visual>
      <origin xyz="0 0.0335 -0.0085" rpy="-0.13 0 0"/>
      <geometry><box size="0.022 0.04 0.013"/></geometry>
      <material name="black"/>
    </visual>
    <visual>
      <origin xyz="0 0.0525 0.013" rpy="-0.13 0 0"/>
      <geometry><box size="0.027 0.012 0.052"/></geometry>
      <material name="black"/>
    </visual>
  </link>
  <joint name="robotiq_right_knuckle_joint" type="revolute">
    <parent link="robotiq_base"/>
    <child link="robotiq_right_knuckle"/>
    <origin xyz="0 -0.0127 0.0724" rpy="0 0 3.14159265"/>
    <axis xyz="1 0 0"/>
    <limit lower="0" upper="0.8" effort="10" velocity="2"/>
    <mimic joint="finger_joint1" multiplier="-20" offset="0.8"/>
  </joint>
  <link name="robotiq_right_finger">
    <visual>
      <origin xyz="0 0.006 0.002" rpy="-0.35 0 0"/>
      <geometry><box size="0.02 0.026 0.016"/></geometry>
      <material name="black"/>
    </visual>
    <visual>
      <origin xyz="0 -0.002 0.026"/>
      <geometry><box size="0.022 0.011 0.04"/></geometry>
      <material name="grey"/>
    </visual>
  </link>
  <joint name="robotiq_right_finger_joint" type="revolute">
    <parent link="robotiq_right_knuckle"/>
    <child link="robotiq_right_finger"/>
    <origin xyz="0 0.0376 0.043"/>
    <axis xyz="-1 0 0"/>
    <limit lower="0" upper="0.8" effort="10" velocity="2"/>
    <mimic joint="finger_joint1" multiplier="-20" offset="0.8"/>
  </joint>
</robot>
