"""URDF parsing, mesh loading, and forward and inverse kinematics."""
