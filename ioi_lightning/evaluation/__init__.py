"""Video prediction metrics, and the callback that computes them during validation and testing."""
