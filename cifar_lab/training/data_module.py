"""The LightningDataModule: all images as uint8 on the training device, and no loader workers."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor
from torch.nn import functional

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.loading.compose import Settings, compose
from cifar_lab.config.plan import Plan, check_settings, limited, make_plan
from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import AUGMENT, VIEWS
from cifar_lab.config.settings import parse_config, with_settings
from cifar_lab.config.targets.trust import require_own_code
from cifar_lab.console import notice
from cifar_lab.data.augment.epoch import AugmentedEpoch, StoredImages
from cifar_lab.data.augment.per_image import Transform, build_transforms
from cifar_lab.data.augment.transforms import rescale
from cifar_lab.data.batch import Batch
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.example_log import ExampleLog, asking_for_logits
from cifar_lab.data.load import load_dataset
from cifar_lab.data.normalization import Normalization, Normalize, measure_normalization
from cifar_lab.data.sampler import StepSampler, evaluation_parts
from cifar_lab.data.splits import Selection, select
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.ancestry import inherited, note_further_training
from cifar_lab.runs.examples import examples_table

if TYPE_CHECKING:
    import pandas

Sizes = tuple[int, int, int]
"""The training, validation and test images."""
Epoch = Callable[[int, int, int], Batch]
"""Makes the batch from a start to a stop in an epoch's order, at the resolution of a step."""
ENDLESS = 2**31 - 1
_LIGHTNINGS_EPOCHS = 1000  # when a Trainer is given no limit of any kind


@dataclass(frozen=True)
class Batches:
    """A lazy loader with a length, which keeps Lightning from fetching ahead."""

    length: int
    generate: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return self.generate()


class ImageDataModule(LightningDataModule):
    """Batches for any LightningModule. Ranks and accumulation split `batch_size` between them."""

    def __init__(
        self,
        name: str = "cifar10",
        root: str | os.PathLike[str] | None = None,
        *,
        seed: int = 0,
        eval_batch_size: int = 128,
        transforms: Sequence[Transform] = (),
        config: Config | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are those under `data`, such as `batch_size`. A `config` stands for all."""
        super().__init__()
        data = {"name": name, "root": root, **settings}
        given = {"seed": seed, "data": data, "evaluation": {"batch_size": eval_batch_size}}
        self.config = config or compose(given)
        augmentations = self.config.data.augmentations
        self._transforms = {key: build_transforms(each, key) for key, each in augmentations.items()}
        self._transforms[AUGMENT] |= {f"transforms[{i}]": each for i, each in enumerate(transforms)}
        self.steps_done = 0
        """As far as batches have been handed out."""
        self._first_step = 0
        self._given_plan: Plan | None = None
        self._log: ExampleLog | None = None
        self._stored: dict[tuple[str, torch.device], StoredImages] = {}
        self._normalizers: dict[torch.device, Normalize] = {}

    @classmethod
    def from_config(cls, config: Settings, *, trust_code: bool = False) -> Self:
        return cls(config=as_config(config, ["data"], trust_code))

    @classmethod
    def for_run(
        cls,
        plan: Plan,
        dataset: Dataset,
        selection: Selection,
        normalization: Normalization,
        first_step: int = 0,
    ) -> Self:
        """For cifar_lab's own Trainer, which follows a plan instead of making one."""
        data = cls(config=plan.config)
        data.dataset, data.normalization, data._given_plan = dataset, normalization, plan
        data.selection = selection
        data.load_state_dict({"steps_done": first_step})
        return data

    @cached_property
    def dataset(self) -> Dataset:
        return load_dataset(self.config.data, inherited(self.config))

    @cached_property
    def selection(self) -> Selection:
        return select(self.config.data, self.dataset)

    @cached_property
    def normalization(self) -> Normalization:
        return measure_normalization(self.config.data, self.dataset.train.images)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.dataset.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def plan(self) -> Plan:
        if self._given_plan is None and self.trainer is not None:
            return _plans_of_trainer(self.config, self._sizes, self.trainer)[0]
        return self._given_plan or _plan_without_trainer(self.config, self._sizes)

    def sample(self, count: int) -> Batch:
        """The first training images on the CPU, normalised and not augmented."""
        return self._plain_batch("train", self.selection.train[:count], torch.device("cpu"))

    def first_epoch(self, device: torch.device) -> Epoch:
        return self._epoch(StepSampler(self.plan, 0, 0), device)

    def first_batch(self, count: int) -> Batch:
        """The run's first training images on the CPU, as augmented."""
        return self.first_epoch(torch.device("cpu"))(0, count, 0)

    def note_logits(self, batch: Batch, logits: Tensor) -> None:
        """Tell `data.hard_examples` and `data.record_examples` how a training batch fared."""
        if self._log is not None and batch.place is not None and batch.count:
            targets = batch.labels if batch.probabilities is None else batch.probabilities.float()
            losses = functional.cross_entropy(logits.detach().float(), targets, reduction="none")
            self._log.note(batch.place, losses, logits.argmax(1) == batch.labels)

    def recorded(self) -> dict[str, np.ndarray]:
        """The arrays of examples.npz, if there are any yet. All ranks must call this together."""
        if self._log is None:
            return {}
        self._log.exchange(self.plan)
        if not (epochs := self._log.epochs):
            return {}
        columns = {name: np.stack([each[name].numpy() for each in epochs], 1) for name in epochs[0]}
        return columns | {"index": self.dataset.train.index[self.selection.train]}

    @property
    def examples(self) -> "pandas.DataFrame":
        """As `Run.examples`, for a Trainer of the user's own."""
        if not (arrays := self.recorded()):
            raise CifarLabError("No examples are recorded. Train with data.record_examples=true.")
        return examples_table(arrays)

    def prepare_data(self) -> None:
        _ = self.dataset  # so that one process alone downloads it

    def setup(self, stage: str) -> None:
        if stage == "fit" and self._given_plan is None:
            _check_callbacks(self.trainer)
            record = getattr(self.trainer and self.trainer.lightning_module, "provenance", {})
            if count := note_further_training(record, self.dataset, self.selection):
                notice(
                    f"The model was trained on {count:,} of the validation and test images. To "
                    "hold out others, make the data from a config whose init_from is that model."
                )
            self.load_state_dict({"steps_done": 0})  # a checkpoint, if any, is loaded after this

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"steps_done": self.steps_done}
        if self._log is not None:
            state["hard_examples"] = self._log.state_dict(self.plan)
        return state

    def use_normalization(self, normalization: Normalization) -> None:
        self.normalization, self._normalizers = normalization, {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps_done = self._first_step = state_dict["steps_done"]
        self._log = None
        if saved := state_dict.get("hard_examples"):
            self._log = ExampleLog(len(saved["losses"]))
            self._log.load_state_dict(saved)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, Batch):
            return batch  # it was made there
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def train_dataloader(self) -> Batches:
        plan = self.plan
        if self._given_plan is not None:  # its Trainer asks again for every epoch
            length = len(self._sampler(plan))
        elif self.trainer is not None:  # which applies its own limit to this length
            whole = _plans_of_trainer(self.config, self._sizes, self.trainer)[1]
            length = whole.steps_per_epoch * self.trainer.accumulate_grad_batches
        else:
            length = plan.steps_per_epoch
        return Batches(length, partial(self._train_batches, plan))

    def val_dataloader(self) -> Batches | list[Batches]:
        plan = self.plan
        batches = self._eval_batches("train", self.selection.val[: plan.scored_val_images])
        return batches if len(batches) else []

    def test_dataloader(self) -> Batches:
        return self._eval_batches("test", np.arange(self.plan.scored_test_images))

    def predict_dataloader(self) -> Batches:
        return self.test_dataloader()

    def _sampler(self, plan: Plan) -> StepSampler:
        """For what is left of the current epoch."""
        if self.trainer is None:  # a plain loop, which may go on for any number of epochs
            epoch = -(-self.steps_done // plan.steps_per_epoch)
            plan = replace(plan, steps=max(plan.steps, (epoch + 1) * plan.steps_per_epoch))
            return StepSampler(plan, 0, epoch * plan.steps_per_epoch)
        epoch = self.trainer.current_epoch
        first_step = max(self._first_step, epoch * plan.steps_per_epoch)
        sampler = StepSampler(plan, self.trainer.global_rank, first_step)
        sampler.set_epoch(epoch)  # nothing is left after a checkpoint of its last batch
        return sampler

    def _epoch(
        self, sampler: StepSampler, device: torch.device, log: ExampleLog | None = None
    ) -> Epoch:
        plan, order, visits = sampler.plan, sampler.order(), None
        if log is not None and plan.passes_per_epoch > 1:
            order = log.in_epoch(order)
            visits = log.visits[order]
        stored, normalize = self._stored_on("train", device), self.normalizer(device)
        data, seed, rows = self.config.data, self.config.seed, self.selection.train[order]
        first, *views = (
            AugmentedEpoch(stored, normalize, data, each, rows, seed, sampler.draw, visits, key)
            for key, each in self._transforms.items()
        )

        def make(start: int, stop: int, step: int) -> Batch:
            batch = first.batch(start, stop, plan.resolution(step))
            batch.images = self.laid_out(batch.images)
            for view in views:
                name = view.setting.removeprefix(VIEWS)
                images, targets = view.batch(start, stop, plan.resolution(step, view.augment))
                batch.views[name], batch.view_targets[name] = self.laid_out(images), targets
            return batch

        return make

    def _train_batches(self, plan: Plan) -> Iterator[Batch]:
        sampler, log = self._sampler(plan), self._log_of(plan)
        plan, done, current = sampler.plan, sampler.first_step, range(0)
        for place in sampler:
            if done not in current:
                current = plan.pass_of(done)
                if log is not None:
                    log.start_pass(plan, current, sampler.order())
                epoch = self._epoch(sampler, self._device, log)
            batch = epoch(place.start, place.stop, place.step)
            self.steps_done = done = place.done_after or done
            # Without a Trainer of its own it cannot know how its batches make up steps.
            batch.place = place if self.trainer else None
            yield batch

    def _log_of(self, plan: Plan) -> ExampleLog | None:
        if self.trainer is None and plan.passes_per_epoch > 1:
            raise CifarLabError("data.hard_examples needs a Trainer. Give it the data module.")
        if self._log is None and self.trainer and asking_for_logits(plan):
            self._log = ExampleLog(plan.train_images)
        return self._log

    def _eval_batches(self, split: str, indices: np.ndarray) -> Batches:
        plan, rank = self.plan, self.trainer.global_rank if self.trainer else 0
        size, ranks = plan.config.evaluation.batch_size, plan.hardware.processes
        parts = evaluation_parts(indices, size, ranks, rank)
        return Batches(
            len(parts), lambda: (self._plain_batch(split, p, self._device) for p in parts)
        )

    @property
    def _sizes(self) -> Sizes:
        return len(self.selection.train), len(self.selection.val), len(self.dataset.test)

    def _plain_batch(self, split: str, indices: np.ndarray, device: torch.device) -> Batch:
        stored, chosen = self._stored_on(split, device), torch.from_numpy(indices).to(device)
        pixels = rescale(stored.images[chosen], self.config.data.image_size)
        normalize = self.normalizer(device)
        images, labels = self.laid_out(normalize(pixels.permute(0, 3, 1, 2))), stored.labels[chosen]
        return Batch(images, labels, stored.source_index[chosen], normalized_by=normalize)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _stored_on(self, split: str, device: torch.device) -> StoredImages:
        if (split, device) not in self._stored:
            labels = self.selection.labels if split == "train" else None
            self._stored[split, device] = StoredImages.of(self.dataset, split, device, labels)
        return self._stored[split, device]

    @torch.inference_mode(False)  # it outlasts a `validate`, and an attack's gradients pass it
    def normalizer(self, device: torch.device) -> Normalize:
        if device not in self._normalizers:
            self._normalizers[device] = Normalize(self.normalization).to(device)
        return self._normalizers[device]

    def laid_out(self, images: Tensor) -> Tensor:
        """Channels-last only for a module that asks, since it breaks the common `view`."""
        module = self.trainer.lightning_module if self.trainer else None
        if getattr(module, "channels_last", False):
            return images.contiguous(memory_format=torch.channels_last)
        return images.contiguous()


def as_config(settings: Settings, built: Sequence[str], trust_code: bool) -> Config:
    """A dictionary may be a saved run's, so code in the sections that are `built` needs trust."""
    if not isinstance(settings, Mapping):
        return settings
    if not trust_code:
        # Composing may import what any section names.
        named = {key: settings.get(key) for key in built} if _is_whole(settings) else settings
        require_own_code(named, "The config", "add trust_code=True")
    return parse_config(settings) if _is_whole(settings) else compose(settings)


def _is_whole(settings: Mapping[str, Any]) -> bool:
    sections = ("seed", "model", "data", "optimizer", "scheduler", "loss", "evaluation", "trainer")
    return isinstance(settings, dict) and all(key in settings for key in sections)


def _plan_without_trainer(config: Config, images: Sizes) -> Plan:
    config = with_settings(config, {"trainer.accumulate_grad_batches": 1})
    return _checked_plan(config, _hardware(1), *images)


def _plans_of_trainer(config: Config, images: Sizes, trainer: Trainer) -> tuple[Plan, Plan]:
    """The plan that the Trainer will follow, and the one before its own limit on batches.

    Its length, ranks and accumulation replace the config's.
    """
    epochs, steps = trainer.max_epochs, trainer.max_steps
    if epochs is None and steps == -1:
        epochs = _LIGHTNINGS_EPOCHS
    settings: dict[str, int] = {
        "trainer.max_epochs": epochs or -1,
        "trainer.max_steps": steps if steps > 0 else ENDLESS,
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches,
    }
    sizes = (_hardware(trainer.world_size), *images)
    whole = _checked_plan(with_settings(config, settings), *sizes)

    # Lightning counts micro-batches.
    accumulated = trainer.accumulate_grad_batches
    taken = limited(trainer.limit_train_batches, whole.steps_per_epoch * accumulated)
    settings["trainer.limit_train_batches"] = max(math.ceil(taken / accumulated), 1)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        settings["trainer.overfit_batches"] = settings["trainer.limit_train_batches"]
    return _checked_plan(with_settings(config, settings), *sizes), whole


def _check_callbacks(trainer: Trainer | None) -> None:
    callbacks = getattr(trainer, "callbacks", ())
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks):
        raise CifarLabError(
            "An ImageDataModule splits each batch once and for all, so it cannot follow a "
            "GradientAccumulationScheduler. Use the Trainer's accumulate_grad_batches."
        )


def _checked_plan(config: Config, hardware: Hardware, *images: int) -> Plan:
    check_settings(config, hardware)
    return make_plan(config, hardware, *images)


def _hardware(ranks: int) -> Hardware:
    """As far as the data needs it: how many processes share a batch."""
    return Hardware((), ranks, 1, "ddp" if ranks > 1 else "single", "32-true", 1, "")
