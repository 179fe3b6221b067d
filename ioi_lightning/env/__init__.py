"""The world model and the simulator as gymnasium environments, and the policies that run in them."""
