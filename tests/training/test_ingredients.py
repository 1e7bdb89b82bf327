import pytest
import torch
from torch.nn import functional

from cifar_lab.data.load import load_dataset
from tests.helpers import MLP, checkpoint_of, largest_gap, probe, train, weights_of
from tests.probes import watched

SPEEDNET = ("model=speednet", "model.widths=[8,8,8]", "optimizer=muon")


def test_the_average_follows_its_formula_and_is_what_is_scored(tmp_path):
    recipe = (*MLP, "scheduler=constant", "average.decay=0.15")
    one, two = (train(tmp_path / str(n), *recipe, f"trainer.max_steps={n}") for n in (1, 2))
    before, after = weights_of(one.path), weights_of(two.path)
    expected = 0.15 * before["average.head.weight"] + 0.85 * after["network.head.weight"]
    torch.testing.assert_close(after["average.head.weight"], expected)
    images = torch.from_numpy(load_dataset(two.load_model().config.data).test.images)
    scored = torch.from_numpy(two.predictions.logits)
    torch.testing.assert_close(two.load_model("averaged")(images), scored)
    assert not torch.allclose(two.load_model("last")(images), scored, atol=1e-3)


def test_label_smoothing_is_torchs(tmp_path):
    everything = ("data.val_size=0", "data.batch_size=150", "trainer.max_steps=1")
    still = ("optimizer.lr=1e-12", "data.augment.crop_padding=0", "data.augment.flip=none")
    done = train(tmp_path, *MLP, *everything, *still, "loss.label_smoothing=0.3")
    model = done.load_model()
    split = load_dataset(model.config.data).train
    images, labels = torch.from_numpy(split.images), torch.from_numpy(split.labels)
    expected = functional.cross_entropy(model(images), labels, label_smoothing=0.3)
    assert done.metrics["train/loss"][0] == pytest.approx(expected.item(), abs=1e-5)


def test_resolutions_share_the_steps_and_the_plain_score_stands_beside_tta(tmp_path):
    sizes = ("data.augment.resolutions=[20,24,32]", "evaluation.tta=six")
    done = train(tmp_path / "run", *SPEEDNET, *sizes, *probe("Watch", folder=tmp_path))
    assert [line["side"] for line in watched(tmp_path)] == [20] * 4 + [24] * 3 + [32] * 3
    predictions = done.predictions
    assert done.summary["test_accuracy"] == predictions.correct.mean()
    augmented = predictions.logits_tta.argmax(1) == predictions.labels
    assert done.summary["test_accuracy_tta"] == augmented.mean()
    assert abs(predictions.logits_tta - predictions.logits).max() > 1e-3


def test_speednet_with_muon_learns_the_same_on_two_ranks(tmp_path):
    train(tmp_path / "ranks", *SPEEDNET, "trainer.devices=2")
    train(tmp_path / "alone", *SPEEDNET, "trainer.accumulate_grad_batches=2")
    assert largest_gap(*(weights_of(tmp_path / n, buffers=False) for n in ("ranks", "alone"))) == 0
    stem = checkpoint_of(tmp_path / "ranks")["state_dict"]["network.whiten.weight"]
    assert torch.equal(stem[:12], -stem[12:])


@pytest.mark.parametrize("recipe", ["fast90", "fast94"])
def test_the_fast_recipes_pass_through_all_their_resolutions(tmp_path, recipe):
    watch = probe("Watch", folder=tmp_path)
    small = ("model.widths=[16,16,16]", "trainer.max_epochs=3")
    done = train(tmp_path / "run", f"+experiment={recipe}", *small, *watch)
    resolutions = done.load_model().config.data.augment.resolutions
    assert {line["side"] for line in watched(tmp_path)} == set(resolutions)
    assert done.metrics["train/loss"].iloc[-1] < done.metrics["train/loss"].iloc[0]
