"""Print docs/settings.md from the schema and conf/. `make docs` rewrites the page."""

from itertools import groupby, takewhile

from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading.compose import ConfigLoader, compose
from cifar_lab.config.settings import (
    COMMAND_KEYS,
    is_under,
    listed_values,
    schema_fields,
    spell,
)
from cifar_lab.config.targets import Target
from cifar_lab.runs.identity import is_recipe

INTRODUCTION = """# Settings

<!-- Made by `make docs` from the schema and conf/. -->

Set anything on this page as `key=value`:

```sh
python -m cifar_lab.train model=resnet20 optimizer=sgd optimizer.lr=0.1 trainer.max_epochs=30
```

A *choice* such as `model=resnet20` loads a file of `conf/`, which may change the defaults below.
Add `--cfg job` to print the resulting settings. Hydra's `+` is optional, so `experiment=demo` and
`+experiment=demo` are the same.

A run's *recipe* is the settings that decide what it learns, and an *experiment* is a recipe with
a name. The column "Recipe" says whether a setting belongs to it. Those that do cannot change on
[resume](resume.md), except that `trainer.max_epochs` and `trainer.max_steps` may grow. A blank
means that the setting applies to one command, and is not saved with the run.

The optimizer has three groups of parameters: `filters` have three dimensions or more, `matrices`
have two, and `biases` have fewer.

A `_target_` under `loss`, `optimizer`, `scheduler` or `data` puts [your own](ideas.md) in place
of the built-in ones. The keys beside a `_target_` are its arguments. Of the settings below, your
own optimizer keeps `lr`, `scale_lr`, `reference_batch_size`, `weight_decay` and the groups, and
your own scheduler may have a [`monitor`](ideas.md#a-scheduler)."""
CLOSING = """\
## Hydra's settings, and limits

Of Hydra's own settings, these apply: `hydra.run.dir`, `hydra.sweep.dir`, `hydra.sweeper.params`,
`hydra.searchpath`, `hydra/launcher` and `hydra.launcher.*`. Any other, such as `hydra.callbacks`,
gets a notice. Its flags `-m`, `--cfg`, `--info`, `--config-dir`, `--config-path` and
`--config-name` work as usual. For tab completion, in place of any that your shell has for `python`,
run `eval "$(python -m cifar_lab.train -sc install=bash)"`, or the same with `zsh`.

A YAML file may have 1 MB, 32 levels and 20,000 values, counting those that its aliases repeat. A
config may have 2 MB once its `${...}` are filled in."""
ON_EXPERIMENTS = """\
[Measurements](measurements.md#accuracy-and-time) has their accuracy and time. The experiments that
follow a paper, `layer10` and those on a wide ResNet take hours to days on a CPU, so try
`dry_run=true` first."""


def comment_of(group: str, name: str) -> str:
    """The comment at the head of a choice's file, without its measured figures."""
    lines = (CONF_DIR / group / f"{name}.yaml").read_text().splitlines()
    heading = takewhile(lambda line: line.startswith("# ") and "Measured:" not in line, lines)
    return " ".join(line[2:] for line in heading if "@package" not in line)


def arguments_of(name: str) -> str:
    model = compose(f"model={name}").model
    parameters = Target(model.target, "model").parameters
    own = (key for key in parameters if key not in ("num_classes", "image_size"))
    values = {key: parameters[key].default for key in own} | model.arguments
    return ", ".join(f"`{key}={spell(value)}`" for key, value in values.items())


def page() -> str:
    loader = ConfigLoader()
    lines = [INTRODUCTION, "", "## Choices", "", "| Group | Choices |", "|---|---|"]
    for group in ("data", "optimizer", "scheduler", "loss", "logger", "search"):
        lines.append(f"| `{group}=` | {', '.join(f'`{c}`' for c in loader.choices_of(group))} |")
    lines += ["", "| `model=` | What it is | Its settings under `model` |", "|---|---|---|"]
    for name in loader.choices_of("model"):
        lines.append(f"| `{name}` | {comment_of('model', name)} | {arguments_of(name)} |")
    lines += ["", ON_EXPERIMENTS, "", "| `+experiment=` | What it is |", "|---|---|"]
    for name in loader.choices_of("experiment"):
        lines.append(f"| `{name}` | {comment_of('experiment', name)} |")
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
    return "\n".join([*lines, "", CLOSING])


if __name__ == "__main__":
    print(page())
