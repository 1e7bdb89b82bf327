"""The LightningModule that trains and scores any network, in any Trainer."""

import operator
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from torch import Tensor, nn
from torch.optim import Optimizer

from cifar_lab.config.loading.compose import Settings
from cifar_lab.config.schema import Views
from cifar_lab.config.schema.optim import OptimizerConfig, SchedulerConfig
from cifar_lab.data.batch import Batch
from cifar_lab.data.normalization import Normalization, Normalize
from cifar_lab.data.randomness import seed_generators, seed_of
from cifar_lab.errors import CifarLabError
from cifar_lab.models.losses import check_splittable
from cifar_lab.models.norm_groups import Bypasses, InGroups, NormGroups
from cifar_lab.models.outputs import check_logits, logits_of
from cifar_lab.models.surgery import copy_of
from cifar_lab.optim.optimizers import build_optimizer
from cifar_lab.optim.state import to_scoring, to_training
from cifar_lab.optim.stepping import StepScheduler, build_scheduler
from cifar_lab.parallel.ranks import ranks_of
from cifar_lab.runs.checkpoints import OWN_KEY
from cifar_lab.runs.directory import FORMAT_VERSION
from cifar_lab.runs.model import MODULE_SECTIONS
from cifar_lab.runs.predictions import Predictions
from cifar_lab.runs.scoring import Evaluation, Metrics, check_metric_names, scores_of
from cifar_lab.training.data_module import ImageDataModule, as_config
from cifar_lab.training.module import building, optimization
from cifar_lab.training.module.reloading import needs_module


class _Step(NamedTuple):
    number: int
    """In the run."""
    updates_before: int
    """In this process, by Lightning's count."""


class Classifier(LightningModule):
    """Trains a network that maps images to logits. docs/python.md describes the arguments."""

    def __init__(
        self,
        network: nn.Module,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
        monitor: str | None = None,
        metrics: Metrics | None = None,
        average_decay: float = 0.0,
        tta: Views = "none",
        tta_margin: float = 0.5,
        gradient_clipping: tuple[float, str] | None = None,
        norm_batch: int | None = None,
        channels_last: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_metric_names(metrics or {})
        self.network = network.to(memory_format=torch.channels_last) if channels_last else network
        self.average = copy_of(network).requires_grad_(False) if average_decay else None
        self.loss = nn.CrossEntropyLoss() if loss is None else loss
        self.call_network: Callable[[nn.Module, Tensor], Any] = operator.call
        """A strategy that spreads one batch over several devices replaces this."""
        self.channels_last = channels_last
        self.output: Any = None
        """During a training step: what the network returned, if that is more than logits."""
        self.predictions: dict[str, Predictions] = {}
        """By split, from the latest validation or test."""
        self.provenance: dict[str, Any] = {}
        """The config and the data that it was made from, for its checkpoints."""
        self.make_optimizer = optimizer or partial(build_optimizer, config=OptimizerConfig())
        self.make_scheduler = scheduler or partial(build_scheduler, config=SchedulerConfig())
        self.monitor, self.metrics = monitor, dict(metrics or {})
        self._average_decay, self._gradient_clipping = average_decay, gradient_clipping
        self._views, self._seed = (tta, tta_margin), seed
        self._evaluation = Evaluation()
        self._norm_groups = NormGroups(norm_batch) if norm_batch else None
        self._bypasses: Bypasses | None = None
        self._step_under_way: _Step | None = None
        self._next_step: int | None = None
        """After an update, until the schedule has moved on."""
        self._has_validated = False
        self._gave_logits: bool | None = None
        """Whether any training step has; None before the first."""

    @classmethod
    def from_config(
        cls, config: Settings, data: ImageDataModule, *, trust_code: bool = False, **arguments: Any
    ) -> Self:
        """As the command line builds it. `arguments` go to the constructor, before the config's."""
        return building.from_config(
            cls, as_config(config, MODULE_SECTIONS, trust_code), data, arguments
        )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        *,
        strict: bool = True,
        trust_code: bool = False,
        **arguments: Any,
    ) -> Self:
        """From a checkpoint or a run directory. Nothing that the file holds is run as code."""
        model = building.from_checkpoint(cls, checkpoint_path, strict, trust_code, arguments)
        return model if map_location is None else model.to(map_location)

    @property
    def backbone(self) -> nn.Module:
        """For BackboneFinetuning: the network's own, or else all but its last layer."""
        own = getattr(self.network, "backbone", None)
        layers = [layer for layer in self.network.children() if list(layer.parameters())]
        return own if isinstance(own, nn.Module) else nn.ModuleList(layers[:-1])

    @property
    def classifies(self) -> bool:
        """False if it has been trained by steps without logits alone. Nothing is then scored."""
        return self._gave_logits is not False

    def forward(self, images: Tensor) -> Tensor:
        """The logits of normalised images; in eval mode by the averaged weights, if any."""
        network = self.network if self.training or self.average is None else self.average
        if self.training and self._norm_groups and self._step_under_way:
            network = InGroups(network, self._norm_groups)
        with self._bypasses.grouped() if self._bypasses else nullcontext():
            output = self.call_network(network, images)
        if self.training and self._step_under_way and output is not logits_of(output):
            self.output = output
        return logits_of(output)

    def normalize(self, pixels: Tensor) -> Tensor:
        """From images between 0 and 1, such as `batch.pixels`, to what `forward` takes."""
        if (layer := dict(self.named_children()).get("normalize")) is not None:
            return layer(pixels)  # a subclass's own, which this method would hide in silence
        if data := self._own_data():
            return data.normalizer(pixels.device).from_unit_range(pixels)
        if "normalization" not in self.provenance:
            raise CifarLabError(
                "This Classifier does not know how its images are normalised. Make it with "
                "from_config, or give its Trainer an ImageDataModule."
            )
        normalization = Normalization(**self.provenance["normalization"])
        return Normalize(normalization).to(pixels.device).from_unit_range(pixels)

    def compute_step(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """A training batch's loss, and its class logits; None where it trains no classifier."""
        logits = self(batch.images)
        return self.compute_loss(_widened(logits), batch), logits

    def compute_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The training loss, as a mean over the images. Scores always use plain cross-entropy."""
        logits, targets = _widened(logits), batch.targets
        return self.loss(
            logits, targets.to(logits.dtype) if targets.is_floating_point() else targets
        )

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        batch = Batch.of(batch)
        self.start_step(batch)
        loss, logits = self.check_step(self.compute_step(batch), batch)
        self._gave_logits = self._gave_logits or logits is not None
        figures = {"loss": loss}
        if logits is not None:
            if self.trainer.global_step == 0:
                check_logits(logits, type(self).__name__)
            if data := self._own_data():
                data.note_logits(batch, logits)
            figures["accuracy"] = (logits.detach().argmax(1) == batch.labels).float().mean()
        for name, value in figures.items():
            self.log_figure(f"train/{name}", value, prog_bar=True)
            self.log_figure(
                f"train/epoch_{name}", value, on_step=False, on_epoch=True, sync_dist=True
            )
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        if self.classifies:
            split = f"val_{dataloader_idx}" if dataloader_idx else "val"
            self._evaluation.add(split, self.class_logits, Batch.of(batch))

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        if self.classifies:
            split = f"test_{dataloader_idx}" if dataloader_idx else "test"
            self._evaluation.add(split, self.class_logits, Batch.of(batch), *self._views)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits of a batch of images, with or without labels."""
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def log_figure(self, name: str, value: Any, **options: Any) -> None:
        """Log a built-in figure. cifar_lab's own Trainer lets nobody else add to one."""
        self.log(name, value, **options)

    def check_step(self, result: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise CifarLabError(
                f"compute_step must return (loss, logits), and returned {_in_words(result)}. "
                "Where it trains no classifier, return (loss, None)."
            )
        loss, logits = result
        self.check_loss(loss)
        if logits is not None:
            self._check_classes(logits, batch.labels, "compute_step")
        return loss, logits

    def check_loss(self, loss: object) -> None:
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return
        own = next(filter(self.overrides, ("compute_step", "compute_loss")), None)
        raise CifarLabError(
            f"{f'The {own} of module._target_' if own else 'loss._target_'} must return one "
            f"number as its loss, and returned {_in_words(loss)}. Take the mean over the images."
        )

    def class_logits(self, images: Tensor) -> Tensor:
        """`forward` for scoring, which must not take a network's other outputs for classes."""
        self._check_classes(logits := self(images), images, "forward")
        return logits

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Classifier, method)

    def configure_optimizers(self) -> Any:
        clips = bool(self.trainer.gradient_clip_val or self._gradient_clipping)
        optimizer = optimization.make_optimizer(
            self.make_optimizer, self, self.trainer.precision, clips
        )
        scheduler = optimization.make_scheduler(
            self.make_scheduler, optimizer, *optimization.planned_steps(self.trainer), self.monitor
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val is None and self._gradient_clipping:
            gradient_clip_val, gradient_clip_algorithm = self._gradient_clipping
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    # Each piece of bookkeeping is called from two places, and may be repeated, so that it survives
    # a subclass that replaces a hook without calling super().

    def on_train_start(self) -> None:
        optimization.check_monitors(self.trainer)
        is_split = self.trainer.accumulate_grad_batches * self.trainer.world_size > 1
        if is_split and type(self.loss) in (nn.CrossEntropyLoss, nn.NLLLoss):
            check_splittable(getattr(self.loss, "weight", None), **vars(self.loss))
        if isinstance(self.loss, nn.Module) and self.trainer.precision.endswith("16-true"):
            for buffer in self.loss.buffers():  # such as class weights; the logits come in fp32
                buffer.data = buffer.float() if buffer.is_floating_point() else buffer.data

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.start_step(batch)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._seed is not None and self._step_under_way:
            # All ranks must draw the same noise in their copies of the optimizer.
            seed_generators(seed_of(self._seed, self._step_under_way.number, "update"), self.device)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, StepScheduler):
            # Before the callbacks, which may save. They still see the step's own learning rate.
            self._after_update()
        else:  # from a subclass's own configure_optimizers
            super().lr_scheduler_step(scheduler, metric)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.finish_step()

    def on_train_end(self) -> None:
        to_scoring(self.trainer.optimizers)

    on_fit_end = on_train_end

    def on_validation_model_eval(self) -> None:
        super().on_validation_model_eval()
        to_scoring(self.trainer.optimizers if self.trainer.state.fn == "fit" else ())

    def on_validation_epoch_end(self) -> None:
        self.finish_evaluation()

    def on_validation_end(self) -> None:
        self.finish_step()

    def on_test_epoch_end(self) -> None:
        self.finish_evaluation()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._has_validated:  # a ModelCheckpoint comes before on_validation_end
            self.finish_step()
            optimization.refresh_states(self.trainer, checkpoint)
        optimization.save_scoring_weights(self.trainer, checkpoint)
        if "hyper_parameters" in checkpoint:  # objects would keep the file from loading safely
            checkpoint["hyper_parameters"] = building.plain_values(checkpoint["hyper_parameters"])
        if OWN_KEY not in checkpoint:  # in a run, Saving has been first
            checkpoint[OWN_KEY] = self.checkpoint_record()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.restore_record(checkpoint.get(OWN_KEY, {}))

    def start_step(self, batch: Any) -> None:
        """Bring the schedule to a training batch's step, and seed what the batch will draw."""
        self.finish_step()
        to_training(self.trainer.optimizers)
        place = batch.place if isinstance(batch, Batch) else None
        if place is not None and not batch.count:
            return
        step = self.trainer.global_step if place is None else place.step
        if self._norm_groups and not self._step_under_way:
            self._norm_groups.start_step()
            self._bypasses = None if type(self) is Classifier else Bypasses(self.network)
        self._step_under_way = _Step(step, self.trainer.global_step)
        self._advance_schedule(step)
        if self._seed is not None:
            # Masks that follow the micro-batch's place need no random state in a checkpoint.
            start = place.start if place else (self.global_rank, self.trainer.fit_loop.batch_idx)
            seed_generators(seed_of(self._seed, step, start), self.device)

    def finish_step(self) -> None:
        """After an update, move the average and the schedule; after validation, tell the latter."""
        self._after_update()
        if self._next_step is not None:
            self._advance_schedule(self._next_step)
            self._next_step = None
        if self._has_validated:
            self._has_validated = False
            to_training(self.trainer.optimizers)
            optimization.report_validation(self.trainer)

    def finish_evaluation(self) -> None:
        """Score all ranks' logits together, and log the scores."""
        if not self._evaluation.is_empty:
            self.predictions = self._evaluation.gather(ranks_of(self.trainer))
            for split, predictions in self.predictions.items():
                for name, value in scores_of(predictions, self.metrics).items():
                    shown = name in ("loss", "accuracy")
                    self.log_figure(f"{split}/{name}", value, prog_bar=shown, sync_dist=True)
        self._has_validated = self.trainer.validating and self.trainer.state.fn == "fit"

    def checkpoint_record(self) -> dict[str, Any]:
        """Plain types from which the module can be built again."""
        return self.provenance | {
            "format_version": FORMAT_VERSION,
            "precision": self.trainer.precision,
            "average_decay": self._average_decay,
            "channels_last": self.channels_last,
            "needs_module": needs_module(self),
            "classifies": self._gave_logits,
        }

    def restore_record(self, record: dict[str, Any]) -> None:
        self._gave_logits = record.get("classifies")

    def _own_data(self) -> ImageDataModule | None:
        """That of its Trainer. A teacher shares the student's Trainer, and has none of its own."""
        with suppress(RuntimeError):  # it has no Trainer
            data = getattr(self.trainer, "datamodule", None)
            if isinstance(data, ImageDataModule) and self.trainer.lightning_module is self:
                return data
        return None

    def _check_classes(self, logits: Any, images: Tensor, source: str) -> None:
        """With the usual step, a run has checked its network before it starts."""
        if not self.overrides("compute_step"):
            return
        data, shape = self._own_data(), list(getattr(logits, "shape", ()))
        classes = data.classes if data else self.provenance.get("data", {}).get("classes")
        if len(shape) != 2 or shape != [len(images), len(classes) if classes else shape[1]]:
            raise CifarLabError(
                f"{source} must give a logit for each class of each of {len(images)} images, and "
                f"gave {_in_words(logits)}. To train no classifier, let compute_step return "
                "(loss, None)."
            )

    def _after_update(self) -> None:
        """Move the running statistics and the average, once for each update."""
        if self._step_under_way and self.trainer.global_step > self._step_under_way.updates_before:
            step, self._step_under_way = self._step_under_way.number, None
            self._next_step, self.output = step + 1, None
            if self._bypasses:
                self._bypasses.finish()
                self._bypasses = None
            if self._norm_groups:
                self._norm_groups.finish_step(self.network, self.trainer.strategy.reduce)
            if self.average is not None:
                optimization.update_average(self.average, self.network, self._average_decay, step)

    def _advance_schedule(self, step: int) -> None:
        for scheduler in optimization.step_schedulers(self.trainer):
            # Lightning's fine-tuning callbacks derive a new group's rate from the current one.
            finetunes = any(isinstance(c, BaseFinetuning) for c in self.trainer.callbacks)  # type: ignore[attr-defined]
            scheduler.advance_to(step, added_at_peak=not finetunes)


def _widened(logits: Tensor) -> Tensor:
    return logits if logits.element_size() >= 4 else logits.float()


def _in_words(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
