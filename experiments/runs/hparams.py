"""Write the summaries for TensorBoard's HParams dashboard.

Each run logs its own row. The study's report, which knows which settings vary, defines the columns.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2

from experiments.config import flatten_config
from experiments.config.setting_categories import OPTIMIZER_KEYS
from experiments.runs.records import RunRecord

if TYPE_CHECKING:
    from lightning.pytorch.loggers import TensorBoardLogger

    from experiments.config.plan import Plan

_LEADING_COLUMNS = ("arm", "seed")


def log_hparams(logger: TensorBoardLogger, plan: Plan, record: RunRecord | None) -> None:
    """Log the run's row. Lightning's ``log_hyperparams`` would also define columns, which override the report's."""
    arm = record.arm if record else plan.config.scheme
    hparams = build_run_hparams(plan, arm)
    # With an empty trial id, the dashboard names the row after its directory.
    logger.experiment._get_file_writer().add_summary(summary_v2.hparams_pb(hparams, trial_id=""))
    logger.finalize("success")


def build_hparams_summary(records: Sequence[RunRecord], metric_names: Sequence[str]) -> Summary:
    """Define the columns: the arm, the seed, the settings that differ between ``records``, and the test metrics."""
    values_by_key: dict[str, list[Any]] = defaultdict(list)
    for record in records:
        for key, value in _build_hparams(record.config, record.arm, record.test_set).items():
            values_by_key[key].append(value)
    values_by_key.pop("scheme", None)  # redundant with the arm
    hparam_infos = [
        _build_hparam_info(key, values)
        for key, values in values_by_key.items()
        if key in _LEADING_COLUMNS or len(set(values)) > 1
    ]
    tags = [f"test/{name}" for name in metric_names]
    metric_infos = [api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag), display_name=tag) for tag in tags]
    experiment = api_pb2.Experiment(hparam_infos=hparam_infos, metric_infos=metric_infos)
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=experiment))
    return Summary(value=[Summary.Value(tag=metadata.EXPERIMENT_TAG, metadata=content, tensor=metadata.NULL_TENSOR)])


def build_run_hparams(plan: Plan, arm: str) -> dict[str, Any]:
    """Return the arm, the test set and the settings by dotted key. A run that does not train has no optimizer's."""
    hparams = _build_hparams(plan.config.to_dict(), arm, plan.test_set_id)
    return {key: value for key, value in hparams.items() if plan.is_trainable or key not in OPTIMIZER_KEYS}


def _build_hparams(config: Mapping[str, Any], arm: str, test_set_id: str) -> dict[str, Any]:
    settings = flatten_config(config) | {"arm": arm, "test_set": test_set_id}
    return {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}


def _build_hparam_info(key: str, values: Sequence[Any]) -> Any:
    # The dashboard sorts columns by ``differs`` and then by name, so this flag is the only way to order them.
    info = api_pb2.HParamInfo(name=key, differs=key in _LEADING_COLUMNS)
    value_types = set(map(type, values))
    if value_types <= {int, float}:
        info.type = api_pb2.DATA_TYPE_FLOAT64
        info.domain_interval.min_value = min(values)
        info.domain_interval.max_value = max(values)
    else:
        info.type = api_pb2.DATA_TYPE_BOOL if value_types == {bool} else api_pb2.DATA_TYPE_STRING
        info.domain_discrete.extend(sorted(set(values), key=str))
    return info
