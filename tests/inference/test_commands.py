import csv
import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from cifar_lab import predict
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.inference.labelling import label_files
from cifar_lab.inference.onnx import export_onnx
from cifar_lab.runs.model import load_model
from tests.data import layouts
from tests.helpers import MLP, command, in_process, pipe_without_reader, train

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
    image = next(trained.path.parent.glob("data/test/b/*.png"))
    with pipe_without_reader() as pipe:
        images = [*[image] * 9, tmp_path / "absent.png"]
        done = command("cifar_lab.predict", trained.path, *images, stdout=pipe)
    assert (done.returncode, done.stderr) == (1, "")  # it never came to the absent file


def test_export_writes_the_class_names_and_keeps_an_existing_file(trained, capsys):
    done = command("cifar_lab.export", trained.path)
    assert (done.returncode, done.stderr) == (0, "")
    metadata = onnxruntime.InferenceSession(trained.path / "model.onnx").get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["classes"]) == ["=a", "b", "c"]
    with pytest.raises(SystemExit):
        in_process("cifar_lab.export", trained.path)
    assert "--output" in capsys.readouterr().err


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


def run_predict(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["predict", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        predict.main()
    assert ended.value.code == 1


@pytest.mark.parametrize("option", ["--csv", "--features"])
@pytest.mark.parametrize("paths", [["typo"], ["empty"], ["bad.png"], ["good.png", "typo"]])
def test_a_mistyped_path_leaves_a_good_file_alone(trained, tmp_path, monkeypatch, option, paths):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.png").touch()
    Image.fromarray(CONTENTS.test.images[0]).save(tmp_path / "good.png")
    (kept := tmp_path / "kept").write_text("an hour's work")
    run_predict(monkeypatch, trained.path, *(tmp_path / x for x in paths), option, kept)
    assert kept.read_text() == "an hour's work"


def test_predict_reads_avif_and_names_what_it_does_not(trained, tmp_path, monkeypatch, capsys):
    Image.fromarray(CONTENTS.test.images[0]).save(tmp_path / "new.avif")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "camera.nef").touch()
    run_predict(monkeypatch, trained.path, tmp_path)
    printed = capsys.readouterr()
    assert [line.split("\t")[0] for line in printed.out.splitlines()[1:]] == [
        f"{tmp_path}/new.avif"
    ]
    assert "phone.HEIC: its format is not read" in printed.err
    assert "camera.nef" in printed.err


@pytest.mark.parametrize(("resize", "side"), [("crop", 32), ("squash", 40), ("pad", 16)])
def test_every_use_treats_an_image_as_training_did(tmp_path, resize, side):
    noise, wide = np.random.RandomState(0), []
    for number in range(24):
        small = Image.fromarray(noise.randint(40, 216, (4, 8), np.uint8))
        wide.append(np.asarray(small.resize((96, 48))) // (1 + 3 * (number % 2)))
        path = tmp_path / "data" / ("train", "test")[number > 15] / "ab"[number % 2]
        path.mkdir(parents=True, exist_ok=True)
        Image.fromarray(wide[-1].astype(np.uint16) * 4).save(path / f"{number}.png")
    data = ("data=folder", f"data.root={tmp_path / 'data'}", "data.batch_size=4", "data.val_size=0")
    shape = (f"data.resize={resize}", f"data.image_size={side}")
    done = train(tmp_path / "run", *MLP, "model.depth=1", "trainer.max_epochs=1", *data, *shape)
    model, scored = done.load_model(), done.predictions
    assert model.white == 1023
    in_file_order = np.argsort(scored.source_index)
    logits = scored.logits[in_file_order]
    images = np.stack([*wide[16::2], *wide[17::2]])[..., None].repeat(3, axis=3)
    with torch.no_grad():
        assert np.allclose(model(torch.from_numpy(images)), logits, atol=1e-5)

    dark = tmp_path / "data" / "test" / "b"  # alone, these would get a scale of their own
    confidence = [label.guesses[0][1] for label in label_files([model], [dark], pytest.fail)]
    assert confidence == pytest.approx(scored.confidence[in_file_order][4:], 1e-5)

    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    gap = abs(session.run(None, {"images": images})[0] - logits).max()
    assert gap < 0.02 * np.ptp(logits, axis=0).max()
    assert session.get_modelmeta().custom_metadata_map["white"] == "1023"
    assert session.get_inputs()[0].shape == ["batch", "height", "width", 3]
