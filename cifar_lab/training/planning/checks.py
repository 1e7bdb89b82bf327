"""What is checked before a run has a directory. Nothing here changes the config."""

import torch
from torch import nn

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.loading.saved import check_readable_when_saved
from cifar_lab.config.plan import check_settings
from cifar_lab.config.schema import CLASSIFIER, Config
from cifar_lab.config.targets import Target
from cifar_lab.config.targets.trust import is_ours
from cifar_lab.data.randomness import keeping_random_states
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.imports import quick_imports
from cifar_lab.models.outputs import check_logits, logits_of
from cifar_lab.models.surgery import evaluating
from cifar_lab.training.module.first_weights import explaining_sizes, noise_images
from cifar_lab.training.planning.prepare import PreparedRun


def check_config(config: Config, hardware: Hardware) -> None:
    """All that needs no data, whose download may take minutes."""
    if (name := config.logger.name) != "csv":
        require_extra(name, f"logger={name}", name)
    check_readable_when_saved(config)
    check_settings(config, hardware)


def check_network(network: nn.Module, prepared: PreparedRun) -> None:
    """Refuse a network that does not fit the images, the classes or the micro-batch."""
    plan, classes = prepared.plan, len(prepared.dataset.classes)
    config, name = plan.config, plan.config.model.target
    if not any(parameter.requires_grad for parameter in network.parameters()):
        remedy = "Leave some out of model.freeze" if config.model.freeze else "Choose another model"
        raise CifarLabError(f"{name} has no parameters to train. {remedy}.")
    count = min(2, config.model.norm_batch or plan.micro_batch)
    for side in sorted({config.data.image_size, *config.data.sides}, reverse=True):
        images = noise_images(config, count, side)
        with explaining_sizes(config, images), torch.no_grad(), keeping_random_states():
            logits = logits_of(network(images))
        if getattr(logits, "shape", None) != (count, classes):
            if _has_own_step(config):  # it may train no classifier, and is checked when it does
                return
            raise CifarLabError(
                f"{name} must return {classes} logits an image, and returned "
                f"{getattr(logits, 'shape', type(logits).__name__)}. Let it take num_classes, and "
                "return the logits alone, first of several, or under the name `logits`."
            )
    if not is_ours(name):
        images = noise_images(config, count)
        with explaining_sizes(config, images), keeping_random_states():
            check_logits(logits_of(network(images)), name)
            with evaluating(network):
                check_logits(logits_of(network(images)), name)


def check_users_parts(prepared: PreparedRun, spare: nn.Module) -> tuple[str, ...]:
    """Try the user's loss, optimizer and other parts, if there are any, and return notices."""
    config = prepared.config
    seams = (config.loss, config.optimizer, config.scheduler)
    transforms = (augment.transforms for augment in config.data.augmentations.values())
    entries = (config.metrics, *transforms, config.trainer.callbacks)
    has_target = any(hasattr(seam, "target") for seam in seams)
    if not (has_target or any(entries) or config.module != Config().module):
        return ()
    with quick_imports():  # only they need Lightning, which a process that starts ranks can spare
        from cifar_lab.training.planning.users_parts import try_users_parts
    return try_users_parts(prepared, spare)


def _has_own_step(config: Config) -> bool:
    if config.module.target == CLASSIFIER:
        return False
    overrides = getattr(Target(config.module.target, "module").callee, "overrides", None)
    return bool(overrides and overrides("compute_step"))
