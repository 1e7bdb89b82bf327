"""What a choice with a `_target_` keeps of the settings of the one that it replaces.

Hydra merges all files into one tree, so `model._target_=my.Net` would get simple_cnn's name and
arguments, and `+experiment=fast90 model=resnet20` speednet's widths.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import yaml

from cifar_lab.config.loading.choices import CONF_DIR
from cifar_lab.config.loading.merging import COMMAND_LINE, SCHEMA, Layer
from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import DataConfig
from cifar_lab.config.schema.optim import LearningRates
from cifar_lab.config.settings import assign, flatten
from cifar_lab.config.targets.resolving import Target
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
_RATES = tuple(
    f"{group}{rate}"
    for group in ("", "filters.", "matrices.", "biases.")
    for rate in ("lr", "weight_decay")
)
_NAMED_ENTRIES = ("metrics", "data.augment.transforms", "trainer.callbacks")


def name_of(target: object) -> str:
    return str(target).replace(":", ".").rpartition(".")[2]


def settle_targets(
    settings: dict[str, Any], layers: Sequence[Layer], chosen: set[str]
) -> list[str]:
    """Change the settings in place, and return notices. `chosen` are the groups that were typed."""
    notices: list[str] = []
    for key in _COMMON:
        if not isinstance(section := settings.get(key), dict):
            continue
        was_typed = key in chosen
        own = _without_rival_target(key, section, layers) if was_typed else layers
        if "_target_" not in section or not any("_target_" in x.section(key) for x in own):
            continue
        if section["_target_"] is None and key != "model":  # back to the built-in choice
            settings[key] = {k: v for k, v in section.items() if k in _stock_keys(key)}
            continue
        choice = _Choice(key, section, own, was_typed)
        if key == "optimizer":
            notices += choice.take_own_rates(settings.get("resume") not in (None, "", "auto"))
        notices += (*choice.drop_inherited(), *choice.take_name())
    return notices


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


@dataclass
class _Choice:
    """A section with a `_target_`, and the layers that were merged into it."""

    key: str
    section: dict[str, Any]
    layers: Sequence[Layer]
    was_typed: bool

    def drop_inherited(self) -> Iterator[str]:
        """Remove the arguments that were meant for the choice that this one replaces."""
        key, target = self.key, self.section["_target_"]
        kept = (*_COMMON[key], "name", *self.layers[self._chooser].section(key))
        for name in [name for name in self.section if name not in kept]:
            index = max(self._setters(name), default=self._chooser)
            is_default = self.layers[index].name == SCHEMA
            if self._is_for_another(name, index) and (
                is_default or not _takes_over(key, target, name)
            ):
                del self.section[name]
                yield from self._notice(name, index)

    def take_own_rates(self, resumes: bool) -> Iterator[str]:
        """One optimizer's rates seldom suit another: Prodigy wants 1 where Adam has 0.003."""
        for name in _RATES:
            setters = self._setters(name)
            if not setters or not self._is_for_another(name, setters[-1]):
                continue
            inherited = flatten(self.section).get(name)
            if meant := [index for index in setters if not self._is_for_another(name, index)]:
                value = flatten(self.layers[meant[-1]].section(self.key))[name]
            elif "." in name:
                value = None
            elif resumes:  # our default asks for no change, so the run keeps its saved rate
                value = LearningRates.model_fields[name].default
            else:
                value = _own_rate(self.section, name)
            assign(self.section, name, value)
            if value != inherited and inherited is not None:
                yield from self._notice(name, setters[-1])

    def take_name(self) -> Iterator[str]:
        namer = max(self._setters("name"), default=-1)
        if self.key != "loss" and namer < self._chooser:
            self.section["name"] = name_of(self.section["_target_"])
        elif self.key == "model":
            layers = self.layers[namer], self.layers[self._chooser]
            yield from _check_name(self.section["name"], *layers)

    @cached_property
    def _chooser(self) -> int:
        """The first layer that names this target. A later one that repeats it changes nothing."""
        setters = self._setters("_target_")
        targets = [self.layers[index].section(self.key)["_target_"] for index in setters]
        return setters[targets.index(targets[-1])]

    def _setters(self, name: str) -> list[int]:
        sections = (layer.section(self.key) for layer in self.layers)
        return [i for i, each in enumerate(sections) if name in each or name in flatten(each)]

    def _is_for_another(self, name: str, index: int) -> bool:
        """So is all that came before the target, and what an experiment has for its own choice."""
        if index <= self._chooser:
            return index < self._chooser
        layer, is_stock = self.layers[index], name.partition(".")[0] in _stock_keys(self.key)
        overruled = layer.is_built_in or (self.was_typed and is_stock)
        return _is_experiment(layer, self.key) and overruled

    def _notice(self, name: str, index: int) -> Iterator[str]:
        layer, target = self.layers[index], name_of(self.section["_target_"])
        was_asked_for = self.was_typed or _is_experiment(layer, self.key) or not layer.is_built_in
        if was_asked_for and layer.name != SCHEMA:
            yield f"{layer.name} sets {self.key}.{name}, which {target} does not get."


def _is_experiment(layer: Layer, key: str) -> bool:
    return layer.name != COMMAND_LINE and not layer.name.startswith(f"{key}/")


def _own_rate(section: dict[str, Any], name: str) -> Any:
    """The default in the optimizer's signature, or None if only building it can tell."""
    with suppress(CifarLabError):  # building the target will say what is wrong with it
        target = Target(str(section["_target_"]), "optimizer")
        if name in target.required:
            return section.get(name)
        if name in target.parameters:
            default = target.parameters[name].default
            return float(default) if isinstance(default, int | float) else None
        wraps = target.takes_any or any(key.endswith("._target_") for key in flatten(section))
        if name == "weight_decay" and not wraps:
            return 0.0
    return None


def _without_rival_target(
    key: str, section: dict[str, Any], layers: Sequence[Layer]
) -> Sequence[Layer]:
    """A choice on the command line wins over an experiment's `_target_`, as over its choice."""
    kept = []
    for layer in layers:
        if key != "model" and _is_experiment(layer, key) and "_target_" in layer.section(key):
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


def _takes_over(key: str, path: object, name: str) -> bool:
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
