"""A user's own parts, each with the state or the randomness that makes exactness hard."""

import random
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn import functional
from torchmetrics import MeanMetric

from cifar_lab import Classifier


class TemperedLoss(nn.Module):
    """It learns, from a random start."""

    def __init__(self, num_classes, inner):
        super().__init__()
        self.inner, self.temperature = inner, nn.Parameter(torch.rand(num_classes) + 0.5)

    def forward(self, logits, targets):
        return self.inner(logits * self.temperature, targets)


class Langevin(torch.optim.Optimizer):
    """It draws noise, starts on an empty state, and keeps a count in its groups."""

    def __init__(self, parameters, lr, noise):
        super().__init__(parameters, {"lr": lr, "noise": noise, "updates": 0})

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            group["updates"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["first"] = parameter.grad.clone()
                noise = torch.randn(parameter.shape) * group["noise"] / group["updates"]
                parameter.data -= group["lr"] * (parameter.grad + 0.1 * state["first"] + noise)
        return loss


def speckle(image, spread):
    """It draws from all three global generators."""
    shift = random.random() + np.random.rand() - 1
    return image / 255 + spread * (torch.randn(image.shape) + shift)


def mean_margin(logits, labels):
    return (logits[range(len(labels)), labels] - logits.mean(1)).mean()


class Curriculum(Classifier):
    """It reads the indices, keeps a buffer, and replaces hooks without calling super()."""

    def __init__(self, network, growth, **kwargs):
        super().__init__(network, **kwargs)
        self.growth = growth
        self.register_buffer("weight", torch.tensor(1.0))

    def compute_loss(self, logits, batch):
        each = functional.cross_entropy(logits, batch.labels, reduction="none")
        odd = (batch.indices % 2).float()
        self.log("odd", odd.sum(), reduce_fx="sum", on_step=True, on_epoch=True)
        return super().compute_loss(logits, batch) + self.weight * (each * odd).mean()

    def on_train_batch_start(self, batch, batch_idx):
        pass

    def on_train_batch_end(self, outputs, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        pass

    def on_train_epoch_end(self):
        self.weight *= self.growth
        self.log("weight", self.weight)


class Consistent(Classifier):
    """It attacks its pixels in eval mode, and holds a mixed view and another to its logits."""

    def compute_step(self, batch):
        pixels = batch.pixels.requires_grad_()
        self.network.eval()
        each = functional.cross_entropy(
            self(self.normalize(pixels)), batch.targets, reduction="sum"
        )
        (slope,) = torch.autograd.grad(each, pixels)
        self.network.train()
        logits = self(self.normalize(pixels.detach() + slope))
        loss = self.compute_loss(logits, batch)
        for name, view in batch.views.items():
            other = self(view)
            loss = loss + functional.cross_entropy(other, batch.view_targets[name])
            loss = loss + functional.mse_loss(other, logits)
        return loss, logits


class Encoder(nn.Module):
    def __init__(self, named=False, **_sizes):
        super().__init__()
        self.embed, self.named = nn.Linear(3072, 7), named

    def forward(self, images):
        points = self.embed(images.flatten(1))
        return {"points": points} if self.named else points


class Twins(Classifier):
    """It trains no classifier, and has figures of its own."""

    def compute_step(self, batch):
        outputs = [self(images) for images in (batch.images, batch.views["second"])]
        first, second = (each["points"] if isinstance(each, dict) else each for each in outputs)
        return functional.mse_loss(first, second), None

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val/brightness", batch.pixels.mean())

    def on_load_checkpoint(self, checkpoint):
        pass


class Slipping(Classifier):
    def __init__(self, network, slip, late=False, **kwargs):
        super().__init__(network, **kwargs)
        self.slip, self.late = slip, late

    def compute_step(self, batch):
        assert not self.late or self.trainer  # which the try before a run does not have
        loss = (logits := self(batch.images)).mean()
        return {
            "alone": loss,
            "unreduced": (logits.mean(1), logits),
            "doubled": (loss, logits.repeat(2, 1)),
            "none": (loss, None),
            "side_head": (loss, logits[:, :1].expand(-1, 10)),
        }[self.slip]


def spread(model, images, labels):
    return {"spread": model(images).std()}


class Taught(Classifier):
    def __init__(self, network, teacher, **kwargs):
        super().__init__(network, **kwargs)
        self.teacher = Classifier.load_from_checkpoint(teacher).requires_grad_(False)

    def compute_loss(self, logits, batch):
        return functional.cross_entropy(logits, self.teacher(batch.images).softmax(1))


class Doubled(Classifier):
    def forward(self, images):
        return 2 * super().forward(images)


class Bare(Classifier):
    def training_step(self, batch, batch_idx):
        images, labels = batch
        return functional.cross_entropy(self(images), labels)


class ByHand(Classifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer, loss = self.optimizers(), super().training_step(batch, batch_idx)
        self.log("count", self.global_step + 1.0)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


class Unreduced(Classifier):
    def compute_loss(self, logits, batch):
        return functional.cross_entropy(logits, batch.labels, reduction="none")


class Forgetful(Classifier):
    def __init__(self, network):
        super().__init__(network)


def broken_loss(logits, targets):
    return {}["a planted bug"]


def detached_loss(logits, targets):
    return functional.cross_entropy(logits, targets).detach()


class BrokenConstructor(nn.Module):
    def __init__(self):
        raise ValueError("a planted bug")


def too_bright(image):
    return image.float()


class Diary(Callback):
    """It logs from every kind of hook, and resets its state when an epoch starts."""

    def __init__(self):
        self.seen, self.labels = 0, MeanMetric()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def on_train_epoch_start(self, trainer, module):
        self.seen = 0
        self.log("epoch started", trainer.current_epoch)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen += 1
        gradients = [p.grad for p in module.network.parameters()]
        self.log("grad_norm", nn.utils.get_total_norm(gradients))
        trainer.logger.log_metrics({"count": trainer.global_step + 1}, step=trainer.global_step)
        if trainer.global_step == 7:
            self.log('=rare, "odd"', 7)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.log("label", batch.labels.double().mean(), on_step=True, on_epoch=True)
        self.log("top label", batch.labels.max(), reduce_fx=torch.max)
        self.log("hidden", outputs["loss"], logger=False)

    def on_train_epoch_end(self, trainer, module):
        self.log("seen", self.seen)

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.labels.update(batch.labels)
        self.log("val/hidden", batch.labels.double().mean(), logger=False)
        self.log_dict({"val/label": batch.labels.double().mean(), "val/by_metric": self.labels})

    def on_validation_end(self, trainer, module):
        assert trainer.callback_metrics["val/hidden"] == trainer.callback_metrics["val/label"]

    def on_test_batch_end(self, trainer, module, outputs, batch, index):
        self.log("label", batch.labels.double().mean())


class AddGroup(Callback):
    """Freeze the embedding, and train it from the start or from the second epoch."""

    def __init__(self, late):
        self.late = late

    def setup(self, trainer, module, stage):
        module.network.embed.requires_grad_(stage != "fit")

    def on_train_start(self, trainer, module):
        if not self.late:
            self._add(trainer, module)

    def on_train_epoch_start(self, trainer, module):
        if self.late and trainer.current_epoch == 1:
            self._add(trainer, module)

    def _add(self, trainer, module):
        parameters = list(module.network.embed.requires_grad_().parameters())
        trainer.optimizers[0].add_param_group({"params": parameters, "lr": 0.001, "name": "new"})


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network.blocks, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.network.blocks, optimizer)


class SetRate(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == 2:
            trainer.optimizers[0].param_groups[0]["lr"] = 0.125


class Tutorial(LightningModule):
    """Written with no thought of cifar_lab."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3072, 10)

    def forward(self, images):
        return self.layer(images.view(len(images), -1))

    def training_step(self, batch):
        images, labels = batch
        return functional.cross_entropy(self(images), labels)

    def validation_step(self, batch):
        correct = self(batch[0]).argmax(1) == batch[1]
        count = correct.float().mean() * len(correct)  # not a number for an empty batch
        self.log("correct", count, reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class OwnOptimizer(Classifier):
    def configure_optimizers(self):
        optimizer, steps = (
            torch.optim.SGD(self.parameters(), 0.01),
            self.trainer.estimated_stepping_batches,
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Surgeon(Classifier):
    def __init__(self, network, scale=1.0, **kwargs):
        super().__init__(network, **kwargs)
        self.save_hyperparameters(ignore=["network", "loss"])
        network.blocks[0][1] = nn.LeakyReLU(scale)


class Deaf(torch.optim.SGD):
    def step(self, closure=None):
        return super().step()


def dim(image):
    return image.float() / 255 * 0.5


def touch(name):
    Path(name).touch()


def loss_with_a_cpu_tensor(logits, targets):
    return functional.cross_entropy(logits + torch.zeros(10), targets)


def loss_that_reads(logits, targets):
    return functional.cross_entropy(logits, targets) / max(1, logits.max().item())


class Bold(torch.optim.SGD):
    """Like Prodigy, it wants rates of its own."""

    def __init__(self, params, lr=0.5, weight_decay=0.25):
        super().__init__(params, lr, weight_decay=weight_decay)


class Reticent(Bold):
    def __init__(self, params, **options):
        super().__init__(params, **options)


class TwoMinded(torch.optim.SGD):
    """Like schedulefree's, it trains other weights than it offers, and the way back rounds."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        for group in self.param_groups:
            group["training"] = False

    def train(self):
        self._switch(True, 1 / 0.7)

    def eval(self):
        self._switch(False, 0.7)

    def step(self, closure=None):
        assert self.param_groups[0]["training"]
        return super().step(closure)

    def _switch(self, training, factor):
        for group in self.param_groups:
            for parameter in group["params"] if group["training"] != training else ():
                parameter.data *= factor if parameter in self.state else 1
            group["training"] = training
            self.state.update({p: self.state[p] for p in group["params"]})


class Logs(Callback):
    def __init__(self, hook, column, by_logger=False):
        def log(trainer, module, *_):
            (trainer.logger.log_metrics if by_logger else module.log_dict)({column: 1.0})

        setattr(self, hook, log)


class AlsoScores(Classifier):
    def __init__(self, network, column, replaces=False, **kwargs):
        super().__init__(network, **kwargs)
        self.column, self.replaces = column, replaces

    def test_step(self, batch, batch_idx):
        self.log(self.column, 0.75)
        if not self.replaces:
            super().test_step(batch, batch_idx)


class Ending(nn.Module):
    def __init__(self, num_classes, ending):
        super().__init__()
        self.layer, self.ending = nn.Linear(3072, num_classes), ending

    def forward(self, images):
        logits = self.layer(images.flatten(1))
        return {
            "softmax": logits.softmax(1),
            "log_softmax": logits.log_softmax(1),
            "sigmoid": logits.sigmoid(),
            "by_hand": logits.exp() / logits.exp().sum(1, keepdim=True),
            "in_eval": logits if self.training else logits.softmax(1),
        }[self.ending]


class Softened(Classifier):
    def forward(self, images):
        return super().forward(images).softmax(1)


def weighted_loss(logits, targets):
    return functional.cross_entropy(logits, targets, torch.arange(1.0, 11))


def divided_sum(logits, targets):
    return functional.cross_entropy(logits, targets, reduction="sum") / len(targets)
