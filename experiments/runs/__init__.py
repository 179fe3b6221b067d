"""Plan, prepare, train and score one run, and store its records in a run directory."""
