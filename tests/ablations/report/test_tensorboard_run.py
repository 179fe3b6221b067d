"""The report's TensorBoard run, as TensorBoard's own backend reads it."""

import io
from itertools import product
from types import SimpleNamespace

from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard import context, plugin_util
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

from ablations.output_directory import OutputDirectory
from experiments.runs.hparams import log_hparams
from tests.ablations.report.synthetic_results import FRAME_COUNT, SPECIAL_CHARACTERS, SyntheticRun, write_study


def test_hparams_columns_are_arm_seed_differing_settings_and_test_metrics(tmp_path, run_cli):
    points = list(product(("a", SPECIAL_CHARACTERS), (0, 1), (0.5, 2)))
    runs = [SyntheticRun(arm, {"mine": lr, "psnr": 9}, seed, {"adam.lr": lr}) for arm, seed, lr in points]
    write_study(tmp_path, runs)
    for run in OutputDirectory(tmp_path).find_runs().values():
        logger = TensorBoardLogger(run.path, name="", version="", default_hp_metric=False)
        logger.log_metrics({"epoch": 0, "test/mine": run.result.metrics["mine"]})
        plan = SimpleNamespace(
            config=SimpleNamespace(to_dict=run.record.config.copy), test_set_id="t", is_trainable=True
        )
        log_hparams(logger, plan, run.record)
    run_cli("report", tmp_path)

    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "runs")).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(tmp_path))
    backend = context.RequestContext(), backend_context.Context(base_plugin.TBContext(data_provider=provider)), ""
    experiment = get_experiment.Handler(*backend, api_pb2.GetExperimentRequest()).run()
    assert [info.name for info in experiment.hparam_infos] == ["arm", "seed", "adam.lr"]
    assert [info.name.tag for info in experiment.metric_infos] == ["test/mine", "test/psnr"]
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=99)
    rows = list_session_groups.Handler(*backend, request).run().session_groups
    actual_points = [
        (row.hparams["arm"].string_value, row.hparams["seed"].number_value, row.metric_values[0].value) for row in rows
    ]
    assert actual_points == points


def test_tables_and_video_fit_the_dashboard(tmp_path, run_cli):
    metrics = {f"metric{index}": 1 for index in range(8)}
    write_study(tmp_path, [SyntheticRun(arm, metrics) for arm in [SPECIAL_CHARACTERS, *"bcdefg"]])
    run_cli("report", tmp_path)
    events = EventAccumulator(str(tmp_path / "runs/comparison")).Reload()
    html = plugin_util.markdown_to_safe_html(events.Tensors("1-mine/table")[0].tensor_proto.string_val[0])
    assert max(row.count("<th") for row in html.split("<tr>")) <= 7
    assert all(name in html for name in metrics)
    assert "=cmd|&lt;script&gt;$\\x_ [b]&amp;" in html.replace("&#36;", "$")
    video = Image.open(io.BytesIO(events.Images("1-mine/video")[0].encoded_image_string))
    assert video.n_frames == 4 * FRAME_COUNT
    assert 1 < video.width / video.height < 2
