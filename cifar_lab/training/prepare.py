"""Everything that is settled before training starts."""

from dataclasses import dataclass

from torch import nn

from cifar_lab.config.hardware import Hardware
from cifar_lab.config.plan import Plan, check_settings, make_plan
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.load import load_dataset
from cifar_lab.data.preparation import Normalization, measure_normalization
from cifar_lab.training.network import new_network


@dataclass(frozen=True)
class PreparedRun:
    plan: Plan
    dataset: Dataset
    normalization: Normalization
    notices: tuple[str, ...] = ()

    @property
    def config(self) -> Config:
        return self.plan.config

    def new_network(self) -> nn.Module:
        return new_network(self.config, len(self.dataset.classes))


def prepare_run(config: Config, hardware: Hardware) -> PreparedRun:
    check_settings(config, hardware)  # before a download that may take minutes
    dataset = load_dataset(config.data)
    # With the data's real place, a saved config works from any folder and without $CIFAR_LAB_DATA.
    config = with_setting(config, "data.root", dataset.origin)
    plan = make_plan(config, hardware, len(dataset.train), len(dataset.test))
    return PreparedRun(plan, dataset, measure_normalization(config.data, dataset.train.images))
