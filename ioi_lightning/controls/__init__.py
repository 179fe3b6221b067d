"""Controls, which turn joint trajectories into the conditioning inputs of a scheme, and the rig that they use."""
