"""Using a model on data that it was not trained on, and at other sizes."""

import csv
import shutil
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from cifar_lab import compose
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.data.dataset import Contents
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.inference.labelling import label_files
from cifar_lab.training.module.first_weights import new_network
from tests.data import layouts
from tests.helpers import MLP, in_process, train


def contents():
    return layouts.sample(train=150, test=30)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = ("data=folder", f"data.root={layouts.folders(folder / 'data', contents())}")
    return train(folder / "run", *MLP, *data, "data.image_size=48", "evaluation.tta=six")


def in_file_order(predictions):
    return predictions.logits[predictions.source_index.argsort()]


def test_any_labelled_images_will_do(trained, tmp_path):
    model, data = trained.load_model(), trained.path.parent / "data"
    alone = shutil.copytree(data / "test", tmp_path / "alone" / "test")
    for path in layouts.binary(tmp_path / "batch", contents()).glob("data_batch*"):
        path.unlink()
    np.savez(tmp_path / "numbers.npz", x=contents().test.images, y=contents().test.labels)
    for place in (alone, alone.parent, tmp_path / "batch", tmp_path / "numbers.npz"):
        found = evaluate(model, str(place))
        assert found.accuracy_by_class() == trained.predictions.accuracy_by_class()
        assert found.loss == pytest.approx(trained.predictions.loss, abs=1e-5)
    shutil.copytree(alone / "dog", tmp_path / "dogs" / "dog")
    assert evaluate(model, str(tmp_path / "dogs")).labels.tolist() == [5] * 3


def test_a_copy_with_hugging_faces_name_for_the_crab(tmp_path):
    def copy(name):
        whole = layouts.sample(("a", name), train=150)
        return layouts.folders(tmp_path / name, Contents(whole.train, whole.test, whole.classes))

    done = train(tmp_path / "run", *MLP, "data=folder", f"data.root={copy('cra')}")
    assert evaluate(done.load_model(), str(copy("crab"))).loss == pytest.approx(
        done.predictions.loss
    )


def test_corruptions_get_a_table_by_severity(trained, tmp_path, capsys):
    test, model, expected = contents().test, trained.load_model(), {}
    (folder := tmp_path / "CIFAR-10-C").mkdir()
    np.save(folder / "labels.npy", np.tile(test.labels, 5).astype(np.uint8))
    for name, harm in (("fog", lambda x, n: x // n), ("snow", lambda x, n: np.roll(x, n, 0))):
        levels = [harm(test.images, severity) for severity in range(1, 6)]
        np.save(folder / f"{name}.npy", np.concatenate(levels))
        guesses = [model(torch.from_numpy(images)).argmax(1).numpy() for images in levels]
        expected[name] = [(guess == test.labels).mean() for guess in guesses]
    expected["mean"] = np.mean(list(expected.values()), 0)
    arguments = [trained.path, "--data", tmp_path, "--csv", table := tmp_path / "table.csv"]
    in_process("cifar_lab.evaluate", *arguments)
    heading, *rows = csv.reader(table.read_text().splitlines())
    assert heading == ["corruption", *(f"severity_{n}" for n in range(1, 6)), "mean"]
    assert [row[0] for row in rows] == list(expected)
    for name, *values in rows:
        assert [*map(float, values)] == pytest.approx([*expected[name], np.mean(expected[name])])
    assert f"{np.mean(expected['mean']):.2%}" in capsys.readouterr().out.splitlines()[-1]


def test_predict_works_at_the_runs_size(trained):
    model, folder = trained.load_model(), trained.path.parent / "data" / "test"
    shares = torch.from_numpy(in_file_order(trained.predictions)).softmax(1).amax(1)
    labelled = [label.guesses[0][1] for label in label_files([model], [folder], pytest.fail)]
    assert labelled == pytest.approx(shares.tolist(), abs=2e-3)


@pytest.mark.parametrize("name", sorted({*ConfigLoader().choices_of("model")} - {"timm"}))
def test_every_built_in_model_takes_other_sizes(name):
    for side in (48, 224):
        config = compose(f"model={name}", f"data.image_size={side}")
        with torch.device("meta"):
            assert new_network(config, 3)(torch.empty(2, 3, side, side)).shape == (2, 3)


def test_pixels_in_another_range_or_order_do_not_pass_in_silence(trained):
    model, images = trained.load_model(), torch.from_numpy(contents().test.images)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(model(images.float()), model(images), atol=0.02, rtol=0)
    with pytest.warns(UserWarning, match="Multiply those from 0 to 1 by 255"):
        model(images / 255)
    with pytest.raises(CifarLabError, match=r"permute\(0, 2, 3, 1\)"):
        model(images.permute(0, 3, 1, 2))


def test_several_runs_are_an_ensemble_of_their_probabilities(trained, tmp_path, capsys):
    data = trained.path.parent / "data"
    other = train(tmp_path / "other", *MLP, "data=folder", f"data.root={data}", "seed=1")
    logits = torch.from_numpy(np.stack([in_file_order(r.predictions) for r in (trained, other)]))
    shares = logits.softmax(2).mean(0)
    labels = trained.predictions.labels[trained.predictions.source_index.argsort()]
    in_process("cifar_lab.evaluate", trained.path, other.path, "--csv", table := tmp_path / "t.csv")
    figures = {row[0]: row[2] for row in csv.reader(table.read_text().splitlines()) if not row[1]}
    assert float(figures["loss"]) == pytest.approx(
        -shares[range(30), labels].log().mean().item(), abs=1e-5
    )
    in_process("cifar_lab.predict", trained.path, other.path, data / "test", "--csv", table)
    confidences = [
        float(row["confidence"]) for row in csv.DictReader(table.read_text().splitlines())
    ]
    assert confidences == pytest.approx(shares.amax(1).tolist(), abs=2e-3)
    shapes = train(tmp_path / "shapes", *MLP, "trainer.max_steps=1")
    with pytest.raises(SystemExit):
        in_process("cifar_lab.evaluate", trained.path, shapes.path)
    assert "has other classes than" in capsys.readouterr().err


def test_the_features_are_what_the_head_takes(trained, tmp_path):
    model, folder = trained.load_model(), trained.path.parent / "data" / "test"
    in_process(
        "cifar_lab.predict", trained.path, folder, "--features", tmp_path / "f.npz", "--tta", "six"
    )
    with np.load(tmp_path / "f.npz") as saved:
        features, paths = torch.from_numpy(saved["features"]), saved["paths"]
    images = torch.from_numpy(np.stack([Image.open(path).resize((48, 48)) for path in paths]))
    assert features.shape == (30, 16)
    torch.testing.assert_close(model.features(images), features)
    torch.testing.assert_close(model.network.head(features), model(images))


def test_numbers_for_named_classes_must_count_from_0_and_their_meaning_is_shown(
    trained, tmp_path, capsys
):
    model, test = trained.load_model(), contents().test
    np.savez(tmp_path / "from_1.npz", x=test.images, y=test.labels % 9 + 1)
    with pytest.raises(CifarLabError, match=r"labels 1 to 9.* 0 airplane, 1 automobile"):
        evaluate(model, str(tmp_path / "from_1.npz"))
    np.savez(tmp_path / "from_0.npz", x=test.images, y=test.labels % 9)
    evaluate(model, str(tmp_path / "from_0.npz"))
    printed = capsys.readouterr()
    assert "0 airplane, 1 automobile" in " ".join((printed.out + printed.err).split())


class Letters:
    """As EMNIST's, its classes differ in case alone."""

    classes = ("A", "B", "a", "b")

    def __init__(self, train):
        sample = layouts.sample(self.classes, train=60, test=20)
        self.split = sample.train if train else sample.test

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        return self.split.images[index], self.split.labels[index]


def test_classes_that_differ_in_case_alone_stay_apart(tmp_path):
    done = train(tmp_path / "run", *MLP, f"data._target_={__name__}.Letters")
    model, test = done.load_model(), Letters(train=False).split
    assert model.classes == Letters.classes
    assert np.array_equal(evaluate(model, trust_code=True).labels, done.predictions.labels)
    np.savez(tmp_path / "named.npz", x=test.images, y=np.array(Letters.classes)[test.labels])
    assert np.array_equal(evaluate(model, str(tmp_path / "named.npz")).labels, test.labels)
