"""The Cosmos-Predict2.5 family."""
