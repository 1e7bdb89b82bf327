"""Everything that is settled before training starts, and the network that follows from it."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from cifar_lab.config.hardware import Hardware
from cifar_lab.config.plan import Plan, check_settings, make_plan
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.data.dataset import SIDE, Dataset
from cifar_lab.data.load import load_dataset
from cifar_lab.data.preparation import Normalization, measure_normalization
from cifar_lab.errors import CifarLabError
from cifar_lab.models.build import build_network
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.optim.schedule import Schedule
from cifar_lab.runs.checkpoints import network_weights, read_checkpoint, resolve_checkpoint
from cifar_lab.runs.model import load_weights


@dataclass(frozen=True)
class Job:
    plan: Plan
    dataset: Dataset
    normalization: Normalization
    notices: tuple[str, ...] = ()

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config.scheduler, self.plan.steps, self.plan.steps_per_epoch)

    def new_network(self) -> nn.Module:
        """The seed's initial network, the same in every process."""
        model = self.config.model
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            network = build_network(model.target, model.arguments, len(self.dataset.classes))
        if model.gradient_checkpointing and not enable_checkpointing(network):
            raise CifarLabError(
                f"model.gradient_checkpointing found no blocks in {model.target}. "
                "Keep the blocks in an nn.Sequential, each a module with layers inside."
            )
        return network

    def load_initial_weights(self, network: nn.Module, source: str) -> None:
        path = resolve_checkpoint(source)
        load_weights(network, network_weights(read_checkpoint(path)), path)


def prepare_job(config: Config, hardware: Hardware) -> Job:
    check_settings(config, hardware)  # before a download that may take minutes
    dataset = load_dataset(config.data)
    # With the data's real place, a saved config works from any folder and without $CIFAR_LAB_DATA.
    config = with_setting(config, "data.root", dataset.origin)
    plan = make_plan(config, hardware, len(dataset.train), len(dataset.test))
    return Job(plan, dataset, measure_normalization(config.data, dataset.train.images))


def check_network(job: Job, network: nn.Module) -> None:
    """Refuse a network that does not fit the images, the classes or the micro-batch."""
    name, classes = job.config.model.target, len(job.dataset.classes)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise CifarLabError(f"{name} has no parameters to train. Choose another model.")
    count = min(2, job.plan.micro_batch)
    for side in sorted({SIDE, *job.config.data.augment.resolutions}, reverse=True):
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                logits = network(torch.randn(count, 3, side, side))
        except (RuntimeError, ValueError, AssertionError) as error:
            remedy = "Choose a model for such images"
            if side != SIDE:
                remedy = f"Remove {side} from data.augment.resolutions"
            elif count == 1:
                remedy += ", or a larger micro-batch"
            raise CifarLabError(
                f"{name} cannot take {count} x 3 x {side} x {side} images: {error}. {remedy}."
            ) from error
        if getattr(logits, "shape", None) != (count, classes):
            raise CifarLabError(
                f"{name} must return one tensor of {classes} logits an image, and returned "
                f"{getattr(logits, 'shape', type(logits).__name__)}. Let it take num_classes."
            )


def fit_layout(job: Job, network: nn.Module) -> Job:
    """Give up channels-last for a network that cannot take it, as one that calls `view` cannot."""
    if not job.config.trainer.channels_last:
        return job
    images = torch.zeros(2, 3, SIDE, SIDE).contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            network.to(memory_format=torch.channels_last)(images)
    except RuntimeError:
        config = with_setting(job.config, "trainer.channels_last", False)
        plan = replace(job.plan, config=config, hardware=replace(job.plan.hardware, winograd=False))
        notice = "Channels-last is off, as the model fails with it. Prefer flatten() to view()."
        return replace(job, plan=plan, notices=(*job.notices, notice))
    return job
