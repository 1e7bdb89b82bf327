"""A Classifier from its config, with every seam built by the one builder."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from cifar_lab.config.hardware.accelerators import MPS
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.plan import lr_scale
from cifar_lab.config.schema import CLASSIFIER, Config
from cifar_lab.config.schema.fields import Component
from cifar_lab.config.schema.optim import LossConfig
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.config.settings import parse_config, saved_settings, with_setting
from cifar_lab.config.targets import Target, explaining
from cifar_lab.config.targets.instantiate import build, build_callable
from cifar_lab.config.targets.trust import outside_code, require_own_code
from cifar_lab.data.randomness import keeping_random_states, seed_generators, seed_of
from cifar_lab.data.splits import data_record
from cifar_lab.errors import CifarLabError
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.losses import WeightedCrossEntropy
from cifar_lab.models.masks import (
    apply_masks,
    follow,
    keep_still_in_eval,
    match_masks,
    with_computed,
)
from cifar_lab.models.surgery import copy_of
from cifar_lab.optim.optimizers import build_optimizer
from cifar_lab.optim.stepping import build_scheduler
from cifar_lab.runs.ancestry import seen_record
from cifar_lab.runs.checkpoints import OWN_KEY, read_checkpoint, resolve_checkpoint
from cifar_lab.runs.code_copy import as_trained
from cifar_lab.runs.identity import Identity, run_of
from cifar_lab.runs.scoring import build_metrics
from cifar_lab.training.data_module import ImageDataModule
from cifar_lab.training.module.first_weights import (
    StartingNetwork,
    new_network,
    refuse_opacus,
    starting_network,
    takes_channels_last,
)
from cifar_lab.training.module.reloading import are_alike

Module = TypeVar("Module", bound=LightningModule)
_PIXELS_FOR_INITIALIZING = 5000 * 32 * 32
_PROVENANCE = ("config", "data", "normalization", "arguments", "seen")


def from_config(
    kind: type[Module], config: Config, data: ImageDataModule, arguments: Mapping[str, Any]
) -> Module:
    given, start = dict(arguments), None
    if "network" not in arguments:
        start = starting_network(config, data.classes)
        given["network"] = initialized(start, config, data)
        on_mps = config.trainer.accelerator != "cpu" and MPS.count()
        if config.trainer.channels_last and not on_mps and "channels_last" not in arguments:
            given["channels_last"] = takes_channels_last(
                new_network(config, data.num_classes), config
            )
    model = assemble(kind, config, data.num_classes, _uses_kernels(config), given, start)
    accept_weights(model, {})
    balance_classes(model, config, data)
    model.provenance = {"arguments": plain_values(arguments)}
    if "network" not in arguments:  # or else the config does not describe it
        if not _is_base(kind):
            config = with_setting(config, "module._target_", f"{kind.__module__}.{kind.__name__}")
        model.provenance |= provenance_of(config, data)
    return model


def for_trying(
    kind: type[Module], data: ImageDataModule, kernels: bool, **arguments: Any
) -> Module:
    """One whose steps can be called without a Trainer. `arguments` hold a spare network."""
    model = assemble(kind, data.config, data.num_classes, kernels, arguments)
    model.provenance = {"normalization": asdict(data.normalization), "data": data.dataset.record()}
    model.log = lambda *args, **kwargs: None
    return model


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a checkpoint can hold."""

    def is_plain(value: object) -> bool:
        if type(value) in (list, tuple):
            return all(map(is_plain, value))  # type: ignore[call-overload]
        return value is None or type(value) in (bool, int, float, str)

    return {name: value for name, value in values.items() if is_plain(value)}


def initialized(start: StartingNetwork, config: Config, data: ImageDataModule) -> nn.Module:
    """The data takes over the weights' normalisation, or else the network may look at the data."""
    data.use_normalization(start.normalization_for(config.data, data.normalization))
    initialize = getattr(start.network, "initialize_from_data", None)
    if initialize and not start.is_trained:
        with keeping_random_states():
            seed_generators(seed_of(config.seed, "initialize"))
            initialize(data.sample(_PIXELS_FOR_INITIALIZING // config.data.image_size**2).images)
    return start.network


def balance_classes(model: Any, config: Config, data: ImageDataModule) -> None:
    """The weights are a buffer, so a module that is loaded without its data has them too."""
    is_asked = isinstance(config.loss, LossConfig) and config.loss.class_weights == "balanced"
    if is_asked and isinstance(model.loss, WeightedCrossEntropy):
        model.loss.balance(torch.from_numpy(data.selection.labels[data.selection.train]))


def provenance_of(config: Config, data: ImageDataModule) -> dict[str, Any]:
    return {
        "config": saved_settings(config),
        "data": data_record(data.dataset, data.selection),
        **seen_record(config, data.dataset, data.selection),
        "normalization": asdict(data.normalization),
    }


def from_checkpoint(
    kind: type[Module],
    source: str | os.PathLike[str],
    strict: bool,
    trust_code: bool,
    arguments: Mapping[str, Any],
) -> Module:
    checkpoint = read_checkpoint(path := resolve_checkpoint(source))
    record, named = checkpoint[OWN_KEY], arguments
    arguments = {**record.get("arguments", {}), **named}
    if "config" in record:
        identity = Identity.stored(parse_config(record["config"]), record)
        config, classes = identity.config, len(record["data"]["classes"])
        if run := run_of(path):
            config = identity.with_copies(config, run)
        built = _built_here(kind, config, named)
        if not trust_code:
            require_own_code(built, path, "add trust_code=True")
        with as_trained(identity.code, path, list(outside_code(built))).in_use():
            if "network" not in arguments:
                arguments["network"] = new_network(config, classes)
            arguments.setdefault("channels_last", record["channels_last"])
            model = assemble(kind, config, classes, _uses_kernels(config), arguments)
        model.provenance = {key: record[key] for key in _PROVENANCE if key in record}
    elif "network" in arguments:
        averages = {"average_decay": decay} if (decay := record["average_decay"]) else {}
        saved = {} if _is_base(kind) else plain_values(checkpoint.get("hyper_parameters", {}))
        model = kind(**averages | saved | arguments)
    else:
        raise CifarLabError(
            f"{path} is of a Classifier that was not made from a config. "
            "Give its network again: load_from_checkpoint(path, network=...)."
        )
    accept_weights(model, record)
    model.on_load_checkpoint(checkpoint)
    with explaining(
        f"The weights in {path} do not fit", "Give the arguments that it was made with."
    ):
        model.load_state_dict(checkpoint["state_dict"], strict)
    return model


def accept_weights(model: Any, record: Mapping[str, Any]) -> None:
    """Let it load a state that was pruned or parametrized later. `record` is that checkpoint's."""
    model.register_load_state_dict_pre_hook(partial(_before_loading, record.get("computed", {})))
    model.register_load_state_dict_post_hook(_after_loading)
    model.restore_record(record)  # a subclass's on_load_checkpoint may not call super()


def _before_loading(
    computed: Mapping[str, Tensor], model: Any, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    if model.average is not None:
        follow(model.average, model.network)
    match_masks(model, (key.removeprefix(prefix) for key in state))
    if computed and not prefix:
        fitting = with_computed(state, computed, model.state_dict())
        state.clear()  # it is torch's copy
        state.update(fitting)


def _after_loading(model: nn.Module, _incompatible: Any) -> None:
    apply_masks(model)


def assemble(
    kind: type[Module],
    config: Config,
    classes: int,
    kernels: bool,
    arguments: Mapping[str, Any],
    start: StartingNetwork | None = None,
) -> Any:
    """`arguments` hold the network, and whatever else replaces the config's choice."""
    arguments = dict(arguments)
    network = arguments.pop("network")
    if kernels and arguments.get("channels_last"):
        use_winograd(network, config.trainer.amx)
    # A subclass that the caller names comes before the config's.
    node = config.module.node | ({} if _is_base(kind) else {"_target_": kind})
    with keeping_random_states():
        seed_generators(seed_of(config.seed, "module"))  # a loss may have parameters of its own
        keywords = _keywords(config, classes, arguments)
        _check_takes_keywords(kind, Target(node["_target_"], "module"), keywords)
        offers = {"num_classes": classes}
        node = {key: value for key, value in node.items() if key not in arguments}
        model = build(node, "module", offers, subject=("network", network), keywords=keywords)
    refuse_opacus(*model.modules())
    keep_still_in_eval(model)
    if start:
        start.restore_parametrizations(model.network)
    # A subclass may have changed the network after the average was copied from it.
    is_doubtful = model.average is not None and not _is_base(type(model))
    if is_doubtful and (
        (start and start.underlying) or not are_alike(model.network, model.average, config)
    ):
        model.average = copy_of(model.network).requires_grad_(False)
    return model


def _keywords(config: Config, classes: int, given: Mapping[str, Any]) -> dict[str, Any]:
    trainer = config.trainer
    clipping = (trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
    keywords = {
        "optimizer": partial(
            build_optimizer,
            config=config.optimizer,
            lr_scale=lr_scale(config),
            fused=trainer.fused_optimizer,
        ),
        "scheduler": partial(build_scheduler, config=config.scheduler),
        "monitor": getattr(config.scheduler, "monitor", None),
        "average_decay": config.average.decay,
        "tta": config.evaluation.tta,
        "tta_margin": config.evaluation.tta_margin,
        "gradient_clipping": clipping if trainer.gradient_clip_val else None,
        "norm_batch": config.model.norm_batch,
        "seed": config.seed,
    }
    if "loss" not in given:
        keywords["loss"] = build_callable(_loss_node(config), "loss", {"num_classes": classes})
    if "metrics" not in given:
        keywords["metrics"] = build_metrics(config, classes)
    return keywords | dict(given)


def _loss_node(config: Config) -> dict[str, Any]:
    loss = config.loss
    if isinstance(loss, Component):
        return loss.node
    if loss.class_weights is None:
        return {"_target_": "torch.nn.CrossEntropyLoss", "label_smoothing": loss.label_smoothing}
    return {"_target_": "cifar_lab.models.losses.WeightedCrossEntropy", **loss.model_dump()}


def _is_base(kind: type) -> bool:
    """Whether it is the Classifier itself, which a subclass always has between it and Lightning."""
    return kind.__mro__[1] is LightningModule


def _check_takes_keywords(kind: type, target: Target, keywords: Mapping[str, Any]) -> None:
    if not (isinstance(target.callee, type) and issubclass(target.callee, kind)):
        raise CifarLabError(f"module._target_={target.path} must be a subclass of {CLASSIFIER}.")
    if not target.takes_any and keywords.keys() - target.parameters.keys():
        raise CifarLabError(
            f"module._target_={target.path} would lose the config's loss and optimizer. "
            "Let its __init__ take **kwargs, and pass them on to super().__init__."
        )


def _built_here(kind: type, config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a module builds, now or when it is trained."""
    sections = {"network": "model"} | {s: s for s in ("loss", "optimizer", "scheduler", "metrics")}
    settings = config.model_dump()
    module = settings["module"] if _is_base(kind) else config.module.arguments
    return {key: settings[key] for name, key in sections.items() if name not in given} | {
        "module": module
    }


def _uses_kernels(config: Config) -> bool:
    """The kernels step aside by themselves on a GPU and in other precisions."""
    if config.trainer.compile is True:
        return False
    trainer = config.trainer.model_dump(include={"winograd", "channels_last"})
    return resolve_hardware(TrainerConfig(accelerator="cpu", precision="32", **trainer)).winograd
