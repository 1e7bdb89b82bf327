"""What a choice with a `_target_` keeps of the settings of the one that it replaces.

Hydra merges all files into one tree, so `model._target_=my.Net` would get simple_cnn's name and
arguments, and `+experiment=fast90 model=resnet20` speednet's widths.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import yaml

from cifar_lab.config.choices import CONF_DIR
from cifar_lab.config.layers import COMMAND_LINE, SCHEMA, Layer
from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import DataConfig
from cifar_lab.config.schema.optim import LearningRates
from cifar_lab.config.targets import Target
from cifar_lab.errors import CifarLabError

# The settings of a section that are ours whatever its target.
_COMMON = {
    "model": ("gradient_checkpointing", "norm_batch", "freeze"),
    "optimizer": tuple(key for key in LearningRates.model_fields if key != "name"),
    "data": tuple(key for key in DataConfig.model_fields if key != "name"),
    "scheduler": (),
    "loss": (),
}
# A scheduler's milestones are in other units than ours, and one optimizer's momentum seldom suits
# another, so those two take nothing over by name.
_TAKES_OVER_BY_NAME = ("model", "loss")
_NAMED_ENTRIES = ("metrics", "data.augment.transforms", "trainer.callbacks")


def name_of(target: object) -> str:
    return str(target).replace(":", ".").rpartition(".")[2]


def settle_targets(
    settings: dict[str, Any], layers: Sequence[Layer], chosen: set[str]
) -> list[str]:
    """Change the settings in place, and return notices. `chosen` are the groups that were typed."""
    return [
        notice
        for key in _COMMON
        if isinstance(settings.get(key), dict)
        for notice in _settle(key, settings[key], layers, key in chosen)
    ]


def remove_null_entries(settings: dict[str, Any]) -> None:
    """`_target_=null` turns off what a file or a saved run added, which sweeps need."""
    for key in _NAMED_ENTRIES:
        entries: Any = settings
        for part in key.split("."):
            entries = entries.get(part) if isinstance(entries, dict) else None
        for name, entry in list(entries.items() if isinstance(entries, dict) else ()):
            if entry is None or (isinstance(entry, dict) and entry.get("_target_", "") is None):
                del entries[name]
    if isinstance(module := settings.get("module"), dict) and module.get("_target_", "") is None:
        module.clear()


def _settle(
    key: str, section: dict[str, Any], layers: Sequence[Layer], was_typed: bool
) -> Iterator[str]:
    if was_typed and key != "model":
        layers = _without_rival_target(key, section, layers)
    setter = {name: i for i, layer in enumerate(layers) for name in layer.section(key)}
    if "_target_" not in section or "_target_" not in setter:
        return
    target = section["_target_"]
    if target is None and key != "model":
        stock = _stock_keys(key)
        for name in [name for name in section if name not in stock]:
            del section[name]
        return

    written = layers[setter["_target_"]].section(key)["_target_"]
    own = next(i for i, x in enumerate(layers) if x.section(key).get("_target_") == written)
    for name in [name for name in section if name not in (*_COMMON[key], "_target_", "name")]:
        layer = layers[index := setter.get(name, own)]
        is_experiment = layer.name != COMMAND_LINE and not layer.name.startswith(f"{key}/")
        for_another = layer.is_built_in or (was_typed and name in _stock_keys(key))
        inherited = index < own or (index > own and is_experiment and for_another)
        if not inherited or name in layers[own].section(key):
            continue
        if layer.name == SCHEMA or not _takes_over(key, target, name, layer):
            del section[name]
            was_asked_for = was_typed or is_experiment or not layer.is_built_in
            if was_asked_for and layer.name != SCHEMA:
                yield f"{layer.name} sets {key}.{name}, which {name_of(target)} does not get."
    if key != "loss" and setter.get("name", -1) < own:
        section["name"] = name_of(target)
    elif key == "model":
        yield from _check_name(section["name"], layers[setter["name"]], layers[own])


def _without_rival_target(
    key: str, section: dict[str, Any], layers: Sequence[Layer]
) -> Sequence[Layer]:
    """A choice on the command line wins over an experiment's `_target_`, as over its choice."""
    kept = []
    for layer in layers:
        is_rival = layer.name != COMMAND_LINE and not layer.name.startswith(f"{key}/")
        if is_rival and "_target_" in layer.section(key):
            shared = {k: v for k, v in layer.section(key).items() if k in _COMMON[key]}
            for name in layer.section(key).keys() - shared.keys():
                others = [x.section(key) for x in layers if x is not layer]
                values = [other[name] for other in others if name in other]
                if values:
                    section[name] = values[-1]
                else:
                    section.pop(name, None)
            layer = Layer(layer.name, {key: shared})
        kept.append(layer)
    return kept


@cache
def _stock_keys(key: str) -> frozenset[str]:
    """The settings that any built-in choice of a group has."""
    keys = set(type(getattr(Config(), key)).model_fields)
    for file in (CONF_DIR / key).glob("*.yaml"):
        keys |= yaml.safe_load(file.read_bytes()).keys()
    return frozenset(keys - {"_target_"})


def _takes_over(key: str, path: object, name: str, layer: Layer) -> bool:
    if key not in _TAKES_OVER_BY_NAME:
        return False
    with suppress(CifarLabError):  # building the target will say what is wrong with it
        target = Target(str(path), key)
        # A library's **kwargs are for its own options; a user's may well be for these.
        return name in target.parameters or (target.takes_any and not target.is_in_library)
    return True


def _check_name(name: object, named_by: Layer, chosen_by: Layer) -> Iterator[str]:
    """Files that Hydra finds by itself are read as they are, so their choices stay mere names."""
    is_named_anew = chosen_by.name != f"model/{name}" and not named_by.name.startswith("model/")
    if not (is_named_anew and chosen_by.is_built_in):
        return
    if (CONF_DIR / "model" / f"{name}.yaml").is_file():
        raise CifarLabError(
            f"{named_by.name} gives the name {name} to {chosen_by.name}. To choose that model, "
            f"put `- override /model: {name}` into its defaults list."
        )
    yield f"There is no model called {name}, so that is only a label for {chosen_by.name}."
