from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.model import load_model
from tests.helpers import CONVNET, MLP, TINY, command, largest_gap, own, train, weights_of
from tests.ideas import Curriculum, Surgeon, Tutorial
from tests.probes import MakesAFolder
from tests.training.stock import SHAPES, from_config, stock

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*(workers|treespec|across ranks is zero|ModelCheckpoint|`srun`)"
)
RICH = (
    "model=speednet", "model.widths=[8,8,8]", "optimizer=muon", "average.decay=0.9",
    "data.augment.resolutions=[20,32]", "data.augment.mixup=1", "trainer.gradient_clip_val=1",
)  # fmt: skip


@pytest.mark.parametrize(
    ("recipe", "limits"),
    [
        (RICH, {}),
        (CONVNET, {"accumulate_grad_batches": 2}),
        ((*MLP, *own("module", "Curriculum", growth=2), "average.decay=0.5"), {"max_steps": 7}),
        ((*MLP, "data.val_size=0"), {"limit_train_batches": 0.5}),
        (MLP, {"overfit_batches": 2}),
        (("model._target_=tests.probes.Viewing",), {}),
    ],
)
def test_a_stock_trainer_ends_with_the_command_lines_weights(tmp_path, recipe, limits):
    done = train(tmp_path, *recipe, *(f"trainer.{key}={value}" for key, value in limits.items()))
    model, data = from_config(*recipe)
    trainer = stock(max_epochs=2, **limits)
    trainer.fit(model, data)
    assert trainer.callbacks == []
    assert largest_gap(model.state_dict(), weights_of(done.path)) == 0
    if "overfit_batches" not in limits:
        (scores,) = trainer.test(model, data, verbose=False)
        assert scores["test/loss"] == pytest.approx(done.summary["test_loss"])
        logits = torch.cat(trainer.predict(model, data))
        torch.testing.assert_close(logits, torch.from_numpy(done.predictions.logits))


def test_lightnings_own_checkpoints_resume_within_an_epoch_and_load(tmp_path):
    calm, data = from_config(*RICH)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    stock(max_epochs=2, callbacks=[saver]).fit(calm, data)
    for step in (3, 5):
        resumed, data = from_config(*RICH)
        with pytest.warns(UserWarning):
            stock(max_epochs=2).fit(resumed, data, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert largest_gap(resumed.state_dict(), calm.state_dict()) == 0
    loaded = Classifier.load_from_checkpoint(tmp_path / "step=10.ckpt")
    assert largest_gap(loaded.state_dict(), calm.state_dict()) == 0
    assert load_model(tmp_path / "step=10.ckpt").classes == data.classes


def test_a_loaded_run_gives_the_logits_that_it_scored(tmp_path):
    done = train(tmp_path, *RICH)
    model = Classifier.load_from_checkpoint(tmp_path / "checkpoints" / "last.ckpt").eval()
    ((images, _),) = ImageDataModule("shapes", **SHAPES).test_dataloader()
    torch.testing.assert_close(model(images), torch.from_numpy(done.predictions.logits))


def test_a_named_subclass_needs_no_trust_for_itself(tmp_path):
    train(tmp_path, *MLP, *own("module", "Curriculum", growth=2))
    assert Curriculum.load_from_checkpoint(tmp_path).weight == 4


def test_a_checkpoint_remembers_the_class_and_the_arguments_of_from_config(tmp_path):
    config = compose(*TINY, *MLP)
    data, trainer = ImageDataModule.from_config(config), stock(max_steps=2)
    model = Surgeon.from_config(config, data, scale=0.9, average_decay=0.5)
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    images = data.sample(4).images
    for kind, trust in ((Surgeon, False), (Classifier, True)):
        loaded = kind.load_from_checkpoint(tmp_path / "saved.ckpt", trust_code=trust)
        assert torch.equal(loaded.eval()(images), model.eval()(images))


def test_a_plateau_is_saved_with_its_validation_and_needs_one(tmp_path):
    plateau = own(
        "scheduler", "torch.optim.lr_scheduler.ReduceLROnPlateau", patience=0, threshold=1
    )
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    calm, resumed = from_config(*MLP, *plateau), from_config(*MLP, *plateau)
    stock(max_epochs=3, val_check_interval=5, callbacks=[saver]).fit(*calm)
    stock(max_epochs=3, val_check_interval=5).fit(*resumed, ckpt_path=tmp_path / "step=5.ckpt")
    assert largest_gap(resumed[0].state_dict(), calm[0].state_dict()) == 0
    with pytest.raises(CifarLabError, match="Give it validation data"):
        stock(max_epochs=1).fit(*from_config(*MLP, *plateau, "data.val_size=0"))


def test_changing_accumulation_is_refused():
    with pytest.raises(CifarLabError, match="accumulate_grad_batches"):
        stock(max_epochs=1, callbacks=[GradientAccumulationScheduler({0: 2})]).fit(
            *from_config(*MLP)
        )


def test_loading_runs_no_code_from_the_file(tmp_path):
    torch.save({"hyper_parameters": MakesAFolder(tmp_path / "made")}, tmp_path / "foreign.ckpt")
    with pytest.raises(CifarLabError, match="loading that could run code"):
        Classifier.load_from_checkpoint(tmp_path / "foreign.ckpt")
    assert not (tmp_path / "made").exists()


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 3))


def test_the_plain_constructor_with_any_loader_is_a_plain_loop(tmp_path):
    torch.manual_seed(1)
    loader = DataLoader(TensorDataset(torch.randn(22, 3, 2, 2), torch.arange(22) % 3), 8)
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR
    model = Classifier(linear(), optimizer=sgd, scheduler=cosine, average_decay=0.05)
    trainer = stock(max_epochs=2)
    trainer.fit(model, loader, loader)

    network = linear()
    optimizer, average = sgd(network.parameters()), network[1].bias.detach().clone()
    scheduler = cosine(optimizer, 6)
    for images, labels in [*loader, *loader]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        scheduler.step()
        average = 0.05 * average + 0.95 * network[1].bias.detach()
    assert largest_gap(model.network.state_dict(), network.state_dict()) == 0
    torch.testing.assert_close(model.average[1].bias, average)
    images, labels = loader.dataset.tensors
    correct = (model.average(images).argmax(1) == labels).float().mean()
    assert trainer.callback_metrics["val/accuracy"] == pytest.approx(correct)
    assert {"train/loss", "train/epoch_accuracy", "val/loss"} < trainer.callback_metrics.keys()

    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    with pytest.raises(CifarLabError, match="Give its network again"):
        Classifier.load_from_checkpoint(tmp_path / "plain.ckpt")
    loaded = Classifier.load_from_checkpoint(tmp_path / "plain.ckpt", network=linear())
    assert largest_gap(loaded.state_dict(), model.state_dict()) == 0


class Indices(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seen.append(batch.indices.tolist())


def test_each_epoch_has_its_own_order_in_a_trainer_and_in_a_plain_loop():
    data, watch = ImageDataModule("shapes", **SHAPES), Indices()
    loader = data.train_dataloader()
    by_hand = [batch.indices.tolist() for _ in range(7) for batch in loader]
    stock(max_epochs=7, callbacks=[watch]).fit(Tutorial(), data)
    assert watch.seen == by_hand
    assert len(set(map(tuple, by_hand))) == 35


@pytest.mark.slow
def test_stock_ddp_gives_one_processs_weights_to_our_module_and_to_a_users(tmp_path):
    done = command("tests.training.stock_ddp", tmp_path)
    assert done.returncode == 0, done.stderr
    for name, (model, data) in {
        "ours": from_config(*MLP, "average.decay=0.5", "optimizer=sgd", "optimizer.lr=0.01"),
        "theirs": (Tutorial(), ImageDataModule("shapes", eval_batch_size=11, **SHAPES)),
    }.items():
        trainer = stock(max_epochs=2)
        trainer.fit(model, data)
        weights, scores = torch.load(tmp_path / name)
        assert largest_gap(weights, model.state_dict()) < 1e-6
        for key in scores.keys() - {"train/loss", "train/accuracy"}:  # those are one rank's
            assert abs(scores[key] - trainer.callback_metrics[key]) < 1e-5
