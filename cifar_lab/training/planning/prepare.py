"""Everything that is settled before training starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.plan import Plan, check_settings, make_plan
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.load import load_dataset
from cifar_lab.data.normalization import Normalization, measure_normalization
from cifar_lab.data.splits import Selection, select
from cifar_lab.runs.ancestry import inherited
from cifar_lab.text import plural
from cifar_lab.training.module.network import new_network

if TYPE_CHECKING:
    from cifar_lab.training.data_module import ImageDataModule


_FEWEST_BATCHES, _FEW_STEPS = 5, 100


@dataclass(frozen=True)
class PreparedRun:
    plan: Plan
    dataset: Dataset
    selection: Selection
    normalization: Normalization
    notices: tuple[str, ...] = ()

    @property
    def config(self) -> Config:
        return self.plan.config

    def data_module(self, first_step: int = 0) -> "ImageDataModule":
        from cifar_lab.training.data_module import ImageDataModule  # late, as it needs Lightning

        parts = (self.dataset, self.selection, self.normalization)
        return ImageDataModule.for_run(self.plan, *parts, first_step)

    def new_network(self) -> nn.Module:
        return new_network(self.config, len(self.dataset.classes))


def prepare_run(config: Config, hardware: Hardware, directory: Path | None = None) -> PreparedRun:
    """`directory` is that of a run that continues, whose `init_from` may have changed since."""
    check_settings(config, hardware)  # before a download that may take minutes
    dataset = load_dataset(config.data, inherited(config, directory))
    # With the data's real place, a saved config works from any folder and without $CIFAR_LAB_DATA.
    config = with_setting(config, "data.root", dataset.origin)
    selection = select(config.data, dataset)
    plan = make_plan(config, hardware, len(selection.train), len(selection.val), len(dataset.test))
    normalization = measure_normalization(config.data, dataset.train.images)
    notices = (*selection.notices, *_on_few_images(plan))
    return PreparedRun(plan, dataset, selection, normalization, notices)


def _on_few_images(plan: Plan) -> Iterator[str]:
    """The defaults are for 50,000 images, and on a few hundred would learn nothing."""
    batch = plan.config.data.batch_size
    if plan.train_images < _FEWEST_BATCHES * batch and plan.steps < _FEW_STEPS:
        yield (
            f"With {plan.train_images:,} training images in batches of {batch:,}, the run has only "
            f"{plural(plan.steps, 'step')}. To learn from few images, lower data.batch_size, raise "
            "trainer.max_epochs, and start from a trained run with init_from."
        )
