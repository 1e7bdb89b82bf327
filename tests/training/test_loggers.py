import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import MLP, probe, train


def test_tensorboard_gets_what_metrics_csv_gets(tmp_path):
    done = train(tmp_path, *MLP, "logger=tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("train/loss")}
    assert logged == pytest.approx(done.metrics.set_index("step")["train/loss"].to_dict())


def test_mlflow_gets_what_metrics_csv_gets(tmp_path):
    done = train(tmp_path, *MLP, "logger=mlflow")
    from mlflow import MlflowClient  # here, so that one worker alone waits for it

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("cifar_lab").experiment_id])
    logged = {m.step: m.value for m in client.get_metric_history(run.info.run_id, "train/loss")}
    assert logged == pytest.approx(done.metrics.set_index("step")["train/loss"].to_dict())
    assert (run.info.status, run.data.params["model.name"]) == ("FINISHED", "resmlp")
    assert run.data.metrics["test_accuracy"] == done.summary["test_accuracy"]


def exit_codes(path):
    """W&B's file is a LevelDB log: blocks of 32 kB, of records with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, message, records = path.read_bytes(), 7, b"", []
    while at < len(content):
        size, kind = struct.unpack_from("<HB", content, at + 4)
        message, at = message + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last part
            records, message = [*records, Record.FromString(message)], b""
    return [record.exit.exit_code for record in records if record.HasField("exit")]


def test_wandb_gets_what_metrics_csv_gets_and_learns_of_a_failure(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    import wandb

    recipe = (*MLP, "logger=wandb", "logger.offline=true")
    try:
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / "failed", *recipe, *probe("Fail", step=2))
        done = train(tmp_path / "next", *recipe)
    finally:
        wandb.teardown()
    (failed,), (records,) = (list(tmp_path.glob(f"{n}/**/*.wandb")) for n in ("failed", "next"))
    assert (exit_codes(failed), exit_codes(records)) == ([1], [0])
    assert b"test_accuracy" not in failed.read_bytes()
    for loss in done.metrics["train/loss"]:
        assert f"{loss:.12f}"[:8].encode() in records.read_bytes()
    assert b"test_accuracy" in records.read_bytes()
