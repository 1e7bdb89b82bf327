"""The command line of cifar_lab.train, with Hydra's flags."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from cifar_lab.config.compose import CONF_DIR, Composer
from cifar_lab.config.overrides import key_of
from cifar_lab.config.settings import is_under
from cifar_lab.console import notice

_GROUPS = ("experiment", "model", "data", "optimizer", "scheduler", "logger", "search")
_HONOURED_HYDRA_KEYS = (
    "hydra.run.dir", "hydra.sweep.dir", "hydra.sweeper.params", "hydra.launcher",
    "hydra/launcher", "hydra.searchpath", "hydra.mode", "hydra.job.name",
)  # fmt: skip
_EXAMPLES = """examples:
  python -m cifar_lab.train +experiment=demo
  python -m cifar_lab.train +experiment=wrn_amp trainer.devices=2
  python -m cifar_lab.train -m optimizer.lr=0.001,0.003 seed=0,1,2
  python -m cifar_lab.train resume=RUN_DIR"""


@dataclass(frozen=True)
class Command:
    composer: Composer
    overrides: list[str]
    multirun: bool
    show: str | None


def parse_command() -> Command:
    choices = "\n".join(
        f"  {group}: {', '.join(Composer().choices_of(group))}" for group in _GROUPS
    )
    parser = argparse.ArgumentParser(
        "python -m cifar_lab.train",
        description="Train an image classifier. `--cfg job` lists every setting.",
        epilog=f"choices:\n{choices}\n\n{_EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="settings and choices, as in Hydra")
    add("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
    add("--resolve", action="store_true", help="accepted as in Hydra; `--cfg job` always resolves")
    add("-cd", "--config-dir", type=Path, help="your own folder of model/, experiment/, ...")
    add("-cp", "--config-path", type=Path, default=CONF_DIR, help="a folder in place of conf/")
    add("-cn", "--config-name", default="config", help="the main file in that folder")
    arguments = parser.parse_intermixed_args()
    for key in map(key_of, arguments.overrides):
        if key.startswith(("hydra.", "hydra/")) and not is_under(key, *_HONOURED_HYDRA_KEYS):
            notice(f"{key} has no effect: cifar_lab keeps its own directories, logs and sweeper.")
    composer = Composer(arguments.config_dir, arguments.config_path, arguments.config_name)
    multirun = arguments.multirun or "hydra.mode=MULTIRUN" in arguments.overrides
    return Command(composer, arguments.overrides, multirun, arguments.cfg)


def print_config(command: Command) -> None:
    composed = command.composer.compose(command.overrides)
    if command.show != "job":
        print(OmegaConf.to_yaml({"hydra": composed.hydra_config.hydra}), end="")
    if command.show != "hydra":
        print(yaml.safe_dump(composed.config.model_dump(), sort_keys=False), end="")
