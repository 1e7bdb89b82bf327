import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.inference.onnx import export_onnx
from cifar_lab.runs.model import load_model
from tests.data import layouts
from tests.helpers import MLP, command, train

CONTENTS = layouts.sample(("=a", "b", "c"), train=150, test=21)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = ("data=folder", f"data.root={layouts.folders(folder / 'data', CONTENTS)}")
    scoring = ("evaluation.tta=mirror", "evaluation.batch_size=8", "average.decay=0.5")
    return train(folder / "run", *MLP, *data, *scoring)


def test_evaluate_repeats_the_runs_score_from_a_checkpoint_alone(trained, tmp_path):
    checkpoint = shutil.copy(trained.path / "checkpoints" / "last.ckpt", tmp_path)
    again = evaluate(load_model(checkpoint))
    assert np.array_equal(again.logits, trained.predictions.logits)
    assert np.array_equal(again.logits_tta, trained.predictions.logits_tta)
    done = command("cifar_lab.evaluate", checkpoint)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"{trained.summary['test_accuracy']:.2%}" in done.stdout
    assert f"{trained.summary['test_loss']:.4f}" in done.stdout


@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_evaluate_repeats_the_runs_precision_and_limit(tmp_path, precision):
    limit = ("evaluation.batch_size=8", "trainer.limit_test_batches=2")
    done = train(
        tmp_path, *MLP, *limit, f"trainer.precision={precision}", "trainer.emulate_precision=true"
    )
    assert np.array_equal(evaluate(done.load_model()).logits, done.predictions.logits)
    assert len(evaluate(done.load_model(), whole=True).logits) == 31


def test_other_data_is_matched_by_class_name(trained, tmp_path):
    part = shutil.copytree(
        trained.path.parent / "data", tmp_path / "part", ignore=shutil.ignore_patterns("=a")
    )
    found = evaluate(trained.load_model(), str(part)).accuracy_by_class()
    assert found == {k: v for k, v in trained.predictions.accuracy_by_class().items() if k != "=a"}
    with pytest.raises(CifarLabError, match="classes that the model lacks"):
        evaluate(trained.load_model(), str(layouts.python(tmp_path / "cifar", layouts.sample())))


def test_best_weights_are_those_of_the_best_step(trained):
    assert trained.load_model("best").steps == trained.summary["best_step"]


def test_predict_labels_what_it_can_and_names_the_rest(trained, tmp_path):
    folder = shutil.copytree(trained.path.parent / "data" / "test", tmp_path / "my images")
    (folder / "b" / "broken.jpg").write_text("no image")
    Image.new("L", (300, 200)).save(folder / "large.JPG")
    arguments = (trained.path, folder, tmp_path / "absent.png", "--csv", tmp_path / "out.csv")
    done = command("cifar_lab.predict", *arguments, "--top", 2)
    assert done.returncode == 1
    assert "broken.jpg" in done.stderr
    assert "absent.png" in done.stderr
    assert "Traceback" not in done.stderr
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence", "label_2", "confidence_2"]
    assert len(rows) == 22
    in_file_order = np.argsort(trained.predictions.source_index)
    expected = [("'=a", "b", "c")[label] for label in trained.predictions.predicted[in_file_order]]
    assert [row["label"] for row in rows[:21]] == expected
    confidence = [float(row["confidence"]) for row in rows[:21]]
    assert confidence == pytest.approx(trained.predictions.confidence[in_file_order], abs=1e-4)


def test_predict_stops_when_its_reader_has_left(trained, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [sys.executable, "-m", "cifar_lab.predict", trained.path, tmp_path / "absent.png"]
    done = subprocess.run(arguments, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")  # it never came to the absent file


def test_export_writes_the_class_names_and_keeps_an_existing_file(trained):
    done = command("cifar_lab.export", trained.path)
    assert (done.returncode, done.stderr) == (0, "")
    metadata = onnxruntime.InferenceSession(trained.path / "model.onnx").get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["classes"]) == ["=a", "b", "c"]
    assert "--output" in command("cifar_lab.export", trained.path).stderr


def test_an_export_that_disagrees_is_not_written(trained, tmp_path):
    model = trained.load_model()
    model.network.register_forward_hook(lambda _m, _i, logits: logits + torch.rand_like(logits))
    with pytest.raises(CifarLabError, match="differ from the model's"):
        export_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_data_is_found_from_another_folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.path.parent)
    done = train(tmp_path, *MLP, "data=folder", "data.root=data")
    monkeypatch.chdir(tmp_path)
    assert np.array_equal(evaluate(done.load_model()).logits, done.predictions.logits)
