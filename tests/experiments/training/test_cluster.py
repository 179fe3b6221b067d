"""The ranks of a run that a user starts within their own Slurm job."""

import lightning
import pytest

from experiments.config import TrainerSettings
from experiments.training.trainer import build_trainer_arguments
from ioi_lightning import InputError

JOB_VARIABLES = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "mine", "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}


@pytest.fixture
def create_trainer(monkeypatch, tmp_path):
    def create(variables, **settings):
        for name, value in (JOB_VARIABLES | variables).items():
            monkeypatch.setenv(name, str(value))
        settings = TrainerSettings(accelerator="cpu", devices=2, **settings)
        return lightning.Trainer(**build_trainer_arguments(settings, tmp_path, []))

    return create


@pytest.mark.parametrize(
    ("variables", "is_started_by_slurm"),
    [
        ({"SLURM_NTASKS": 1}, False),
        ({"SLURM_NTASKS": 2}, False),
        ({"SLURM_NTASKS": 8}, False),
        ({"SLURM_NTASKS": 1, "SLURM_NTASKS_PER_NODE": 1, "SLURM_STEP_NUM_TASKS": 1}, False),
        ({"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_STEP_NUM_TASKS": 2}, True),
    ],
)
def test_two_devices_give_two_ranks(create_trainer, variables, is_started_by_slurm):
    trainer = create_trainer(variables)
    assert trainer.world_size == 2
    assert trainer.strategy.cluster_environment.creates_processes_externally == is_started_by_slurm


@pytest.mark.parametrize(("task_count", "node_count"), [(8, 1), (1, 2), (2, 2)])
def test_other_task_counts_are_rejected_with_the_srun_command(create_trainer, task_count, node_count):
    with pytest.raises(InputError, match=f"srun --nodes={node_count} --ntasks-per-node=2"):
        create_trainer({"SLURM_NTASKS": task_count, "SLURM_STEP_NUM_TASKS": task_count}, num_nodes=node_count)
