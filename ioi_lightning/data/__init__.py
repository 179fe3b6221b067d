"""The data pipeline: from recorded or simulated episodes to batches of encoded clips."""
