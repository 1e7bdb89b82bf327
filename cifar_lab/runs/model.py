"""A trained network, rebuilt from a checkpoint alone."""

import os
from typing import Any, get_args

import torch
from torch import Tensor, nn

from cifar_lab.config.networks import build_network
from cifar_lab.config.schema import CLASSIFIER, Config
from cifar_lab.config.settings import parse_config
from cifar_lab.config.targets import Target
from cifar_lab.config.trust import require_own_code
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.checkpoints import OWN_KEY, network_weights, read_checkpoint, resolve_checkpoint
from cifar_lab.runs.copies import as_trained
from cifar_lab.runs.directory import Weights, read_summary
from cifar_lab.runs.identity import Identity, run_of, targets_of
from cifar_lab.runs.trained_model import TrainedModel


def load_model(
    source: str | os.PathLike[str], weights: Weights = "final", trust_code: bool = False
) -> TrainedModel:
    """Load from a run directory or a checkpoint.

    `final` is what the run scored: the averaged weights if it kept any, else the last ones.
    `last` is never averaged, and `best` is what scored best on validation.
    """
    if weights not in get_args(Weights):
        raise CifarLabError(
            f"weights must be one of {', '.join(get_args(Weights))}, not {weights}."
        )
    path = resolve_checkpoint(source, "best" if weights == "best" else "last")
    checkpoint = read_checkpoint(path)
    record = checkpoint[OWN_KEY]
    if "config" not in record:
        raise CifarLabError(
            f"{path} is of a Classifier that was not made from a config. "
            "Load it with Classifier.load_from_checkpoint(path, network=...)."
        )
    identity = Identity.stored(parse_config(record["config"]), record)
    run = run_of(path)
    if run and (problem := read_summary(run).get("loading_problem")):
        raise CifarLabError(f"{path} does not load as it was trained: {problem}")
    config = identity.with_copies(identity.config, run) if run else identity.config
    sections = {"model", "module"} if record["needs_module"] else {"model"}
    if not trust_code:
        built = config.model_dump(include=sections)
        require_own_code(built, path, "add --trust-code (in Python, trust_code=True)")
    chosen = network_weights(checkpoint, {"averaged": True, "last": False}.get(weights))
    if record["needs_module"]:  # the network alone would give other logits than the run's
        kind: Any = Target(CLASSIFIER, "module").callee  # found late, as it needs Lightning
        network: Any = kind.load_from_checkpoint(path, trust_code=trust_code)
        network.average = None if weights == "last" else network.average
    else:
        with as_trained(identity.code, path, targets_of(config, sections)).in_use():
            network = plain_network(config, len(record["data"]["classes"]))
        load_weights(network, chosen, path)
        if record["channels_last"]:
            network.to(memory_format=torch.channels_last)
    return TrainedModel(network, config, record, checkpoint["global_step"], path).eval()


def plain_network(config: Config, classes: int) -> nn.Module:
    """From the run's seed, since a network may keep random values outside its state dict."""
    with keeping_random_states():
        seed_generators(config.seed)
        model, side = config.model, config.data.image_size
        return build_network(model.target, model.arguments, classes, side, fetch=False)


def load_weights(network: nn.Module, weights: dict[str, Tensor], origin: object) -> None:
    own = {key: tuple(value.shape) for key, value in network.state_dict().items()}
    given = {key: tuple(value.shape) for key, value in weights.items()}
    for key in (*own, *given):
        if own.get(key) != given.get(key):
            raise CifarLabError(
                f"The weights in {origin} do not fit this model: {key} is "
                f"{given.get(key, 'absent')} there, and {own.get(key, 'absent')} here. "
                "Use the same model settings and number of classes."
            )
    network.load_state_dict(weights)
