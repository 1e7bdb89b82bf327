"""Settings as plain data: dotted keys, and checking against the schema."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from cifar_lab.config.schema import CLASSIFIER, Config
from cifar_lab.config.schema.data import VIEWS, AugmentConfig
from cifar_lab.config.schema.fields import UNION_TAGS, Component
from cifar_lab.errors import CifarLabError, did_you_mean

# These say what to do with a run, not what the run is, so they are not saved with it.
COMMAND_KEYS = (
    "resume", "resume_changed", "trust_code", "code_from", "dry_run", "sweep", "search",
    "trainer.fast_dev_run", "trainer.max_time", "trainer.fit_memory",
)  # fmt: skip
NAMED_ENTRIES = ("metrics", "data.augment.transforms", "data.views", "trainer.callbacks")
"""The sections whose entries have names of the user's choice."""
_ONLY_FOR = {
    ("shapes",): ("data.train_size", "data.test_size"),
    ("sgd", "muon"): ("optimizer.momentum", "optimizer.nesterov"),
    ("adam", "adamw"): ("optimizer.betas", "optimizer.eps"),
    ("muon",): ("optimizer.muon_momentum", "optimizer.muon_iterations"),
    ("multistep",): ("scheduler.milestones", "scheduler.gamma"),
    ("cosine", "linear"): ("scheduler.final_factor",),
    ("onecycle",): (
        "scheduler.pct_start", "scheduler.div_factor", "scheduler.final_div_factor",
        "scheduler.anneal_strategy", "scheduler.cycle_momentum",
    ),
}  # fmt: skip


def is_under(key: str, *prefixes: str) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def value_at(value: Any, path: Sequence[str]) -> Any:
    """None where the path leads nowhere."""
    for key in path:
        if isinstance(value, list):
            value = value[int(key)] if key.isdecimal() and int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        tree = tree.setdefault(parent, {})
    tree[leaf] = value


def with_settings(config: Config, changes: Mapping[str, Any]) -> Config:
    settings = config.model_dump()
    for key, value in changes.items():
        assign(settings, key, value)
    return parse_config(settings)


def with_setting(config: Config, key: str, value: Any) -> Config:
    return with_settings(config, {key: value})


def remove_null_entries(settings: dict[str, Any]) -> None:
    """`_target_=null` turns off what a file or a saved run added, which sweeps need."""
    views = value_at(settings, ["data", "views"])
    of_views = [f"{VIEWS}{name}.transforms" for name in views] if isinstance(views, dict) else []
    for key in (*NAMED_ENTRIES, *of_views):
        entries = value_at(settings, key.split("."))
        for name, entry in list(entries.items() if isinstance(entries, dict) else ()):
            if entry is None or (isinstance(entry, dict) and entry.get("_target_", "") is None):
                del entries[name]
    if isinstance(module := settings.get("module"), dict) and module.get("_target_", "") is None:
        module.clear()


def differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Compare two flat configs as text, since a limit of 1 and a limit of 1.0 differ."""
    keys = sorted(first.keys() | second.keys())
    return [key for key in keys if spell(first.get(key)) != spell(second.get(key))]


def spell(value: Any) -> str:
    """Write a value as one would type it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def saved_settings(config: Config, with_defaults: bool = True) -> dict[str, Any]:
    excluded: dict[str, Any] = {}
    for key in COMMAND_KEYS:
        assign(excluded, key, True)
    return config.model_dump(exclude=excluded, exclude_defaults=not with_defaults)


def idle_settings(config: Config) -> Iterator[str]:
    """A notice for each setting that was changed, but that the choice in force does not read."""
    values = flatten(config.model_dump())
    changed = differing_keys(values, flatten(Config().model_dump()))
    if config.data.folds and config.data.val_size:
        yield "data.val_size has no effect with data.folds."
    if config.data.views and config.module.target == CLASSIFIER and not config.trainer.callbacks:
        yield "data.views has no effect without a module._target_ that reads batch.views."
    for choices, keys in _ONLY_FOR.items():
        for key in filter(changed.__contains__, keys):
            group = key.split(".")[0]
            is_argument = isinstance(getattr(config, group), Component)
            if not is_argument and (choice := values[f"{group}.name"]) not in choices:
                yield f"{key} has no effect with {group}={choice}."


def schema_fields(
    section: type[BaseModel] = Config, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from schema_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield f"{prefix}{field.alias or name}", field


def listed_values(annotation: Any) -> list[str]:
    """The values of a setting that takes one of a few."""
    if get_origin(annotation) is Annotated:
        return listed_values(get_args(annotation)[0])
    if annotation is bool:
        return ["true", "false"]
    return list(map(str, get_args(annotation))) if get_origin(annotation) is Literal else []


def parse_config(settings: Any) -> Config:
    """Check plain data against the schema, naming each setting that is wrong."""
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise CifarLabError(_explain(error, settings)) from None


def _explain(error: ValidationError, settings: Any) -> str:
    fields, views = dict(schema_fields()), value_at(settings, ["data", "views"])
    if isinstance(views, dict):  # their keys are explained as those of data.augment are
        del fields["data.views"]
        for name in views:
            fields.update(schema_fields(AugmentConfig, f"{VIEWS}{name}."))
    lines: list[str] = []
    wants: dict[str, list[str]] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"] if part not in UNION_TAGS]
        place = ".".join(parts)
        key = next((key for key in fields if is_under(place, key)), None)
        if parts[-1:] == ["_target_"] and place not in fields:
            lines.append(f"{place} must be the import path of a class or a function.")
        elif parts[-1:] == ["[key]"] and not place.startswith("trainer."):
            lines.append(f"{place[:-6]} needs a name of letters, digits, _ and - alone.")
        elif problem["type"] == "extra_forbidden" and "." in parts[-1]:
            lines.append(f"The key {parts[-1]} has a dot. In this file, nest its parts instead.")
        elif key is not None:
            want = problem["msg"].replace("Input should be ", "").replace("a valid ", "a ")
            want = want.removeprefix("Value error, ").replace("a integer", "an integer")
            wants.setdefault(key, []).append(want)
        elif problem["type"] == "extra_forbidden":
            typed = next(iter(flatten({place: problem["input"]})), place)
            lines.append(f"There is no setting {typed}.{_nearest_setting(typed, fields)}")
        elif place == "scheduler.monitor":
            lines.append(f"{place} must name a column, such as val/loss.")
        else:
            lines.append(f"{place or 'The config'} is a group of settings; set its keys instead.")
    for key, expected in wants.items():
        value = value_at(settings, key.split("."))
        wanted = ", or ".join(dict.fromkeys(expected))
        hint = did_you_mean(value, wanted.split("'")[1::2]) if isinstance(value, str) else ""
        if isinstance(value, str) and value[-1:].isdigit() and not hint:
            hint = " If it is a number, write it without quotes."
        lines.append(
            f"{key}={spell(value)} is not allowed. Expected: {wanted}.{hint}\n"
            f"  {key}: {fields[key].description}"
        )
    return "\n".join(lines)


def _nearest_setting(typed: str, fields: Mapping[str, FieldInfo]) -> str:
    same_leaf = [key for key in fields if key.split(".")[-1] == typed.split(".")[-1]]
    if same_leaf:
        return f" Did you mean {min(same_leaf, key=len)}?"
    groups = ["experiment", *Config.model_fields]
    return did_you_mean(typed, [*fields, *groups]) or " `--cfg job` lists the settings."
