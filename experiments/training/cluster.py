"""Select how the processes of a run are started."""

import os

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from experiments.config import TrainerSettings
from ioi_lightning.errors import InputError


def select_cluster_environment(settings: TrainerSettings) -> ClusterEnvironment | None:
    """Return the environment that overrides Lightning's detection, or None to keep that.

    Within any Slurm job, Lightning takes the job's tasks for the ranks. That holds only if srun started one per device.
    """
    if settings.world_size == 1:
        return LightningEnvironment()
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))  # A batch script is a single process.
    if task_count == settings.world_size:
        return None
    if task_count == 1 and settings.num_nodes == 1:
        return LightningEnvironment()  # starts the other ranks as subprocesses
    raise InputError(
        f"The run has {settings.world_size} devices, but Slurm started {task_count} process(es). Start the command "
        f"with 'srun --nodes={settings.num_nodes} --ntasks-per-node={settings.devices}'."
    )
