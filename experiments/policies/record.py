"""The schema of a policy evaluation's ``evaluation.json``."""

from ioi_lightning.storage.records import FrozenModel, Record

RECORD_FILE = "evaluation.json"
SIMULATOR_NAME = "simulator"


class Trial(FrozenModel):
    """The outcome of one episode. The field names are also columns of ``episodes.csv``."""

    world: str
    """The environment: ``SIMULATOR_NAME``, or the name of a world model."""
    policy: str
    task: str
    start: int
    """The seed of the initial state."""
    judged: bool
    """The judge's success label."""
    true: bool | None
    """Success according to the simulator's state. None in a world model."""
    clip: str | None = None
    """The name of the blind clip, if one was written."""
    judged_decoded: bool | None = None
    """The judge's label for the video as reconstructed by the first model's autoencoder. None in a world model."""


class EvaluationRecord(Record):
    """The parameters and the trials of an evaluation, from which its report is built."""

    checkpoints: dict[str, str]
    """Checkpoint paths by environment name."""
    sample_steps: list[int]
    judge: str | None
    demonstrations: int
    steps: int
    """The episode length."""
    trials: list[Trial]
    request: str = ""
    """A digest of the models and the protocol."""

    @property
    def is_blind(self) -> bool:
        """Whether blind clips were written."""
        return self.trials[0].clip is not None
