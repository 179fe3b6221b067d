"""Policy evaluation (the paper's Experiment 3): the protocol, bundled policies, a success classifier and the report."""
