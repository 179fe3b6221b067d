"""The world model, its flow-matching objective, and the construction of its components."""
