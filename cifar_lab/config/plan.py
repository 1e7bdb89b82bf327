"""The Plan: the one place where steps are counted and a batch is split."""

import math
from dataclasses import dataclass

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import AugmentConfig, DataConfig
from cifar_lab.config.schema.optim import OptimizerConfig
from cifar_lab.errors import CifarLabError


@dataclass(frozen=True)
class Plan:
    """Steps count from 0; "after `done` steps" is the moment between steps done - 1 and done."""

    config: Config
    hardware: Hardware
    train_images: int
    val_images: int
    """Held out of training."""
    test_images: int
    steps_per_epoch: int
    steps: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    @property
    def micro_batch(self) -> int:
        """The images that one device holds at a time, which is what BatchNorm sees."""
        return self.config.data.batch_size // _chunks(self.config, self.hardware)

    @property
    def loss_batch(self) -> int:
        """The images of one call of the loss. dp joins its devices' logits before that."""
        return self.micro_batch * (self.hardware.devices if self.hardware.strategy == "dp" else 1)

    @property
    def peak_lr(self) -> float | None:
        """None where a user's optimizer chooses it, and its signature does not tell."""
        lr = self.config.optimizer.lr
        return lr and lr * lr_scale(self.config)

    @property
    def scored_val_images(self) -> int:
        trainer = self.config.trainer
        limits = (trainer.limit_val_batches, trainer.overfit_batches or 1.0)
        return min(self._within(limit, self.val_images) for limit in limits)

    @property
    def scored_test_images(self) -> int:
        return self._within(self.config.trainer.limit_test_batches, self.test_images)

    @property
    def validation_interval(self) -> int | None:
        """Steps between validations; None when there is nothing to validate on."""
        trainer = self.config.trainer
        has_curve = self.config.evaluation.test_curve and self.scored_test_images
        if not (self.scored_val_images or has_curve):
            return None
        return trainer.val_check_interval or trainer.check_val_every_n_epoch * self.steps_per_epoch

    def ends_epoch(self, done: int) -> bool:
        return done % self.steps_per_epoch == 0 or done == self.steps

    def validates_after(self, done: int) -> bool:
        interval = self.validation_interval
        return interval is not None and (done % interval == 0 or done == self.steps)

    def next_pause(self, done: int) -> int:
        """The number of steps done when the next pass ends, or validation or a kept step is due."""
        interval = self.validation_interval or self.steps_per_epoch
        kept = (step for step in self.config.trainer.save_at_steps if step > done)
        return min(self.steps, self.pass_of(done).stop, (done // interval + 1) * interval, *kept)

    def pass_of(self, step: int) -> range:
        """The steps whose images are chosen together: an epoch, or with hard examples a part."""
        passes, (epoch, within) = self.passes_per_epoch, divmod(step, self.steps_per_epoch)
        number = ((within + 1) * passes - 1) // self.steps_per_epoch
        start, stop = (n * self.steps_per_epoch // passes for n in (number, number + 1))
        return range(epoch * self.steps_per_epoch + start, epoch * self.steps_per_epoch + stop)

    @property
    def passes_per_epoch(self) -> int:
        return min(self.config.data.hard_examples.passes, self.steps_per_epoch)

    @property
    def hard_examples_start(self) -> int:
        """The first step of the first pass that is chosen by loss."""
        plain = math.floor(self.config.data.hard_examples.after_epochs * self.steps_per_epoch)
        return self.pass_of(plain - 1).stop

    def resolution(self, step: int, view: AugmentConfig | None = None) -> int:
        sizes = self.config.data.sides_of(view or self.config.data.augment)
        return sizes[step * len(sizes) // max(self.steps, 1)]

    def work_until(self, step: int) -> float:
        """In proportion to the time of the steps before it, where resolutions grow.

        A step has costs that do not grow with its pixels, so the power of the side is below 2.
        """
        sides = self.config.data.sides
        starts = [min(-(-stage * self.steps // len(sides)), step) for stage in range(len(sides))]
        stages = zip(sides, starts, [*starts[1:], step], strict=True)
        return float(sum(side**1.5 * (stop - start) for side, start, stop in stages))

    def _within(self, limit: int | float, images: int) -> int:
        return within_limit(limit, images, self.config.evaluation.batch_size)


def make_plan(
    config: Config, hardware: Hardware, train_images: int, val_images: int, test_images: int
) -> Plan:
    """For a config that has passed `check_settings`."""
    batch, trainer = config.data.batch_size, config.trainer
    if batch > train_images and trainer.max_steps != 0:
        raise CifarLabError(
            f"data.batch_size={batch} is more than the {train_images:,} training images. "
            "Make it smaller."
        )
    limits = (trainer.limit_train_batches, trainer.overfit_batches or 1.0)
    per_epoch = min(limited(limit, max(1, train_images // batch)) for limit in limits)
    budgets = [(trainer.max_epochs or -1) * per_epoch, trainer.max_steps]
    steps = min(budget for budget in budgets if budget is not None and budget >= 0)
    if (kept := max(trainer.save_at_steps, default=0)) > steps:
        raise CifarLabError(
            f"trainer.save_at_steps has {kept}, and the run ends at step {steps:,}. "
            "Choose an earlier step, or train longer."
        )
    return Plan(config, hardware, train_images, val_images, test_images, per_epoch, steps)


def check_settings(config: Config, hardware: Hardware) -> None:
    """Refuse the combinations that are wrong whatever the data."""
    trainer, optimizer, batch = config.trainer, config.optimizer, config.data.batch_size
    if trainer.max_epochs in (None, -1) and trainer.max_steps in (None, -1):
        raise CifarLabError("A schedule needs an end. Set trainer.max_epochs or trainer.max_steps.")
    if trainer.overfit_batches and config.data.hard_examples.passes > 1:
        raise CifarLabError(
            "trainer.overfit_batches repeats the same images, so data.hard_examples cannot choose "
            "them. Set data.hard_examples.passes=1."
        )
    for setting, augment in config.data.augmentations.items():
        _check_sizes(config.data, setting, augment)
    if config.data.fold >= (config.data.folds or 1):
        raise CifarLabError(
            f"data.fold={config.data.fold} needs data.folds above that, since folds count from 0."
        )
    chunks = _chunks(config, hardware)
    if batch % chunks:
        below = batch - batch % chunks
        nearest = " or ".join(str(size) for size in (below, below + chunks) if size)
        raise CifarLabError(
            f"data.batch_size={batch} does not divide over {hardware.devices_per_step} devices x "
            f"{trainer.accumulate_grad_batches} micro-batches. Use {nearest}."
        )
    if hardware.workers > 1:
        _check_hogwild(config)
    _check_norm_batch(config, batch // chunks)
    if config.average.decay and hardware.precision in ("bf16-true", "16-true"):
        raise CifarLabError(
            f"In {hardware.precision}, the small updates of average.decay would round to nothing. "
            "Use trainer.precision=bf16-mixed."
        )
    if (
        isinstance(optimizer, OptimizerConfig)
        and optimizer.name in ("sgd", "muon")
        and optimizer.nesterov
        and optimizer.momentum == 0
    ):
        raise CifarLabError("optimizer.nesterov=true needs optimizer.momentum above 0.")


def lr_scale(config: Config) -> float:
    ratio = config.data.batch_size / config.optimizer.reference_batch_size
    return ratio if config.optimizer.scale_lr else 1.0


def within_limit(limit: int | float, images: int, batch_size: int) -> int:
    """How many images an evaluation scores under a limit on its batches."""
    return min(images, limited(limit, math.ceil(images / batch_size)) * batch_size)


def limited(limit: int | float, batches: int) -> int:
    """Apply a count or a fraction. A fraction above 0 keeps at least one batch."""
    if isinstance(limit, int):
        return min(limit, batches)
    return min(batches, max(int(limit * batches), 1 if limit else 0))


def _check_hogwild(config: Config) -> None:
    if config.model.norm_batch:
        raise CifarLabError(
            "model.norm_batch needs steps that follow each other, and Hogwild's overlap. "
            "Use trainer.strategy=ddp."
        )
    if config.trainer.share_optimizer_state and not isinstance(config.optimizer, OptimizerConfig):
        raise CifarLabError(
            "trainer.share_optimizer_state needs a built-in optimizer, whose state exists "
            "before the first step. Set it to false."
        )


def _check_sizes(data: DataConfig, setting: str, augment: AugmentConfig) -> None:
    side = data.image_size
    sizes = {
        "crop_padding": (augment.crop_padding, side // 2),
        "cutout": (augment.cutout, side),
        "resolutions": (max(data.sides_of(augment)), side),
    }
    for name, (size, limit) in sizes.items():
        if size > limit:
            raise CifarLabError(
                f"{setting}.{name} can be {limit} at the most with data.image_size={side}. "
                "Lower the one, or raise the other."
            )


def _check_norm_batch(config: Config, micro_batch: int) -> None:
    size = config.model.norm_batch
    if size and config.trainer.sync_batchnorm:
        raise CifarLabError(
            "trainer.sync_batchnorm would join model.norm_batch's groups. Drop one."
        )
    if size and micro_batch % size:
        raise CifarLabError(
            f"model.norm_batch={size} does not divide the micro-batch of {micro_batch}. Use fewer "
            f"devices or micro-batches, or model.norm_batch={math.gcd(size, micro_batch)}."
        )


def _chunks(config: Config, hardware: Hardware) -> int:
    return hardware.devices_per_step * config.trainer.accumulate_grad_batches
