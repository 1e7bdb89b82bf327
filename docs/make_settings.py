"""Print docs/settings.md from the schema and conf/. `make docs` rewrites the page."""

from itertools import groupby

from cifar_lab.config.choices import CONF_DIR
from cifar_lab.config.compose import ConfigLoader
from cifar_lab.config.settings import (
    COMMAND_KEYS,
    is_recipe,
    is_under,
    listed_values,
    schema_fields,
    spell,
)

INTRODUCTION = """# Settings

<!-- Made by `make docs` from cifar_lab/config/schema/ and conf/. -->

Set anything as `key=value`; no setting needs a `+`. A choice such as `model=wrn` loads a file of
`conf/`, which may change the defaults below. `--cfg job` prints the result, and `dry_run=true` the
plan. A *recipe* setting is fixed for a run's life, except that the budget may grow; the others may
change on [resume](resume.md). A YAML file may have 1 MB, 32 levels and 20,000 values, counting
those that its aliases repeat, and a config may have 2 MB once its `${...}` are filled in.

A `_target_` under `loss`, `optimizer`, `scheduler` or `data` puts [your own](ideas.md) in place of
the built-in ones. The keys beside a `_target_` are its arguments. Of the settings below, your own
optimizer keeps `lr`, `scale_lr`, `reference_batch_size`, `weight_decay` and the groups.

`optimizer.filters`, `.matrices` and `.biases` are the parameters with more than two, two, and fewer
dimensions. When the fp16 scaler skips an update, the step and the schedule still advance, and the
summary counts it under `skipped_steps`.

Of Hydra's own settings, these apply: `hydra.run.dir`, `hydra.sweep.dir`, `hydra.sweeper.params`,
`hydra.searchpath`, `hydra/launcher` and `hydra.launcher.*`. Any other, such as `hydra.callbacks`,
gets a notice. Its flags `-m`, `--cfg`, `--info`, `--config-dir`, `--config-path` and
`--config-name` work as usual. For tab completion, in place of any that your shell has for `python`,
run `eval "$(python -m cifar_lab.train -sc install=bash)"`, or the same with `zsh`."""


def comment_of(experiment: str) -> str:
    lines = (CONF_DIR / "experiment" / f"{experiment}.yaml").read_text().splitlines()
    return " ".join(
        line[2:] for line in lines[1 : [line[:1] == "#" for line in lines].index(False)]
    )


def page() -> str:
    loader = ConfigLoader()
    lines = [INTRODUCTION, "", "## Choices", "", "| Group | Choices |", "|---|---|"]
    for group in ("model", "data", "optimizer", "scheduler", "loss", "logger", "search"):
        lines.append(f"| `{group}=` | {', '.join(f'`{c}`' for c in loader.choices_of(group))} |")
    lines += ["", "| `+experiment=` | What it is |", "|---|---|"]
    lines += [f"| `{name}` | {comment_of(name)} |" for name in loader.choices_of("experiment")]
    by_section = groupby(schema_fields(), lambda item: item[0].rpartition(".")[0].split(".")[0])
    for section, fields in by_section:
        lines += ["", f"## {section or 'General'}", ""]
        lines += ["| Setting | Default | Recipe | Meaning |", "|---|---|---|---|"]
        for key, field in fields:
            is_obvious = key.endswith(".name") or field.annotation is bool
            listed = "" if is_obvious else ", ".join(listed_values(field.annotation))
            meaning = field.description + (f" One of: {listed}." if listed else "")
            recipe = "yes" if is_recipe(key) else "" if is_under(key, *COMMAND_KEYS) else "no"
            lines.append(f"| `{key}` | `{spell(field.default) or ' '}` | {recipe} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
