"""What a section inherits: from the choice that its `_target_` replaces, and from `init_from`.

Hydra merges all files into one tree, so `model._target_=my.Net` would get simple_cnn's name and
arguments, and `+experiment=fast90 model=resnet20` speednet's widths. The layers tell who set each
key, and so for which choice it was meant. Both public functions change the settings in place, and
their `typed` are the groups that were chosen on the command line.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import yaml

from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading.hydra_internals import COMMAND_LINE, SCHEMA, Layer
from cifar_lab.config.loading.saved import settings_of
from cifar_lab.config.loading.stages import source_path
from cifar_lab.config.schema import Config, ModelConfig
from cifar_lab.config.schema.data import DataConfig
from cifar_lab.config.schema.optim import LearningRates
from cifar_lab.config.settings import assign, flatten
from cifar_lab.config.targets import Target, name_of
from cifar_lab.config.targets.trust import require_own_code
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
_DEFAULT_LAYERS = (SCHEMA, "model/simple_cnn")
_HOW_TO_TRAIN = ModelConfig.model_fields.keys() - {"name", "target"}


def settle_targets(settings: dict[str, Any], layers: Sequence[Layer], typed: set[str]) -> list[str]:
    """Leave each `_target_` only what was meant for it, and return notices of what it lost."""
    notices = []
    for key in _COMMON:
        if not isinstance(section := settings.get(key), dict):
            continue
        own = _without_rival_target(key, section, layers) if key in typed else layers
        if "_target_" not in section or not any("_target_" in x.section(key) for x in own):
            continue
        if section["_target_"] is None and key != "model":  # back to the built-in choice
            settings[key] = {k: v for k, v in section.items() if k in _stock_keys(key)}
            continue
        choice = _Choice(key, section, own, was_typed=key in typed)
        if key == "optimizer":
            choice.take_own_rates(resumes=settings.get("resume") not in (None, "", "auto"))
        choice.drop_inherited_arguments()
        choice.take_name()
        notices += choice.notices
    return notices


def take_architecture(settings: dict[str, Any], layers: Sequence[Layer], typed: set[str]) -> bool:
    """Take the network and the image size of `init_from`'s run, where the user has chosen none.

    Return whether the network was taken.
    """
    source = settings.get("init_from")
    saved = settings_of(source_path(source)) if isinstance(source, str) and source else {}
    if not isinstance(old := saved.get("model"), dict):
        return False
    asked = [layer for layer in layers if layer.name not in _DEFAULT_LAYERS]
    model = {key: value for layer in asked for key, value in layer.section("model").items()}
    is_another = settings["model"].get("_target_") != old.get("_target_")
    if is_another and ("model" in typed or "_target_" in model):
        return False
    if is_another:
        if not settings.get("trust_code"):
            require_own_code(old, source, "add trust_code=true")
        kept = {k: v for k, v in settings["model"].items() if k in _HOW_TO_TRAIN or k in model}
        settings["model"] = {k: v for k, v in old.items() if k not in _HOW_TO_TRAIN} | kept
    size = saved.get("data", {}).get("image_size")
    if size and not any("image_size" in layer.section("data") for layer in asked):
        settings["data"]["image_size"] = size
    return is_another


class _Choice:
    """A section with a `_target_`. A layer is known by its place in the order of merging."""

    def __init__(
        self, key: str, section: dict[str, Any], layers: Sequence[Layer], was_typed: bool
    ) -> None:
        self.key, self.section, self.layers, self.was_typed = key, section, layers, was_typed
        self.target = section["_target_"]
        self.notices: list[str] = []
        setters = self._setters("_target_")
        targets = [layers[index].section(key)["_target_"] for index in setters]
        self.chooser = setters[targets.index(targets[-1])]
        """The first layer that names this target. A later one that repeats it changes nothing."""

    def take_own_rates(self, resumes: bool) -> None:
        """One optimizer's rates seldom suit another: Prodigy wants 1 where Adam has 0.003."""
        for name in _RATES:
            setters = self._setters(name)
            meant = [index for index in setters if self._is_meant_for_it(name, index)]
            if not setters or setters[-1] in meant:
                continue
            if meant:
                value = flatten(self.layers[meant[-1]].section(self.key))[name]
            elif "." in name:  # a group's, which then follows the optimizer's
                value = None
            elif resumes:  # our default asks for no change, so the run keeps its saved rate
                value = LearningRates.model_fields[name].default
            else:
                value = _own_rate(self.section, name)
            if flatten(self.section).get(name) not in (value, None):
                self._note_loss(name, setters[-1])
            assign(self.section, name, value)

    def drop_inherited_arguments(self) -> None:
        """An argument for the replaced choice stays only if the target takes it over by name."""
        kept = (*_COMMON[self.key], "name", *self.layers[self.chooser].section(self.key))
        for name in [name for name in self.section if name not in kept]:
            setter = max(self._setters(name), default=self.chooser)
            if self._is_meant_for_it(name, setter):
                continue
            if self.layers[setter].name == SCHEMA or not _takes_over(self.key, self.target, name):
                del self.section[name]
                self._note_loss(name, setter)

    def take_name(self) -> None:
        """The target's own, unless a name came with it or after it."""
        namer = max(self._setters("name"), default=-1)
        if self.key != "loss" and namer < self.chooser:
            self.section["name"] = name_of(self.target)
        elif self.key == "model":
            named_by, chosen_by = self.layers[namer], self.layers[self.chooser]
            self.notices += _check_name(self.section["name"], named_by, chosen_by)

    def _setters(self, name: str) -> list[int]:
        sections = (layer.section(self.key) for layer in self.layers)
        return [i for i, each in enumerate(sections) if name in each or name in flatten(each)]

    def _is_meant_for_it(self, name: str, setter: int) -> bool:
        """What came before the target is not, nor what an experiment has for its own choice."""
        layer = self.layers[setter]
        if setter <= self.chooser or not _is_experiment(layer, self.key):
            return setter >= self.chooser
        is_stock = name.partition(".")[0] in _stock_keys(self.key)
        return not (layer.is_built_in or (self.was_typed and is_stock))

    def _note_loss(self, name: str, setter: int) -> None:
        """A default that nobody asked for goes without a word."""
        layer, target = self.layers[setter], name_of(self.target)
        was_asked_for = self.was_typed or _is_experiment(layer, self.key) or not layer.is_built_in
        if was_asked_for and layer.name != SCHEMA:
            self.notices += [f"{layer.name} sets {self.key}.{name}, which {target} does not get."]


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


def _check_name(name: object, named_by: Layer, chosen_by: Layer) -> list[str]:
    """Files that Hydra finds by itself are read as they are, so their choices stay mere names."""
    is_named_anew = chosen_by.name != f"model/{name}" and not named_by.name.startswith("model/")
    if not (is_named_anew and chosen_by.is_built_in):
        return []
    if (CONF_DIR / "model" / f"{name}.yaml").is_file():
        raise CifarLabError(
            f"{named_by.name} gives the name {name} to {chosen_by.name}. To choose that model, "
            f"put `- override /model: {name}` into its defaults list."
        )
    return [f"There is no model called {name}, so that is only a label for {chosen_by.name}."]
