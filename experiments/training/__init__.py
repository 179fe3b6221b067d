"""Configure Lightning's Trainer so that an interrupted run resumes with identical results."""
