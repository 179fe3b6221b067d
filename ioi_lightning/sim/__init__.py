"""The built-in simulator: tabletop manipulation with a Franka Panda in MuJoCo."""
