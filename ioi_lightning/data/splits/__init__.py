"""Assignment of episodes to the train, validation and test splits, and detection of leakage between them."""
