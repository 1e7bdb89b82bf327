"""The command line of cifar_lab.train, with Hydra's flags."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from cifar_lab.config.choices import CONF_DIR, GROUPS
from cifar_lab.config.completion import print_completion
from cifar_lab.config.compose import ConfigLoader

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_EXAMPLES = """examples:
  python -m cifar_lab.train +experiment=demo
  python -m cifar_lab.train +experiment=wrn_amp trainer.devices=2
  python -m cifar_lab.train -m optimizer.lr=0.001,0.003 seed=0,1,2
  python -m cifar_lab.train resume=RUN_DIR"""


@dataclass(frozen=True)
class Command:
    loader: ConfigLoader
    overrides: list[str]
    multirun: bool


def parse_command() -> Command | None:
    """None for a flag that only asks a question, which is answered here."""
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    loader = ConfigLoader(arguments.config_dir, arguments.config_path, arguments.config_name)
    overrides, info = arguments.overrides, arguments.info
    if info and "=" in info:  # argparse took the first override for the flag's value
        overrides, info = [info, *overrides], "all"
    if info and info not in _INFO:
        parser.error(f"--info takes one of: {', '.join(_INFO)}")
    if arguments.shell_completion:
        print_completion(overrides, parser)
    elif info:
        _print_info(loader, overrides, info)
    elif arguments.cfg:
        _print_config(loader, overrides, arguments.cfg)
    else:
        return Command(loader, overrides, arguments.multirun or "hydra.mode=MULTIRUN" in overrides)
    return None


def _parser() -> argparse.ArgumentParser:
    by_group = {group: ConfigLoader().choices_of(group) for group in GROUPS}
    choices = "\n".join(f"  {group}: {', '.join(c)}" for group, c in by_group.items() if c)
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
    add("-i", "--info", nargs="?", const="all", help=f"print Hydra's view: {', '.join(_INFO)}")
    add("-sc", "--shell-completion", action="store_true", help="with install=bash or install=zsh")
    add("-cd", "--config-dir", type=Path, help="your own folder of model/, experiment/, ...")
    add("-cp", "--config-path", type=Path, default=CONF_DIR, help="a folder in place of conf/")
    add("-cn", "--config-name", default="config", help="the main file in that folder")
    return parser


def _print_config(loader: ConfigLoader, overrides: list[str], part: str) -> None:
    composed = loader.compose(overrides)
    if part != "job":
        print(OmegaConf.to_yaml({"hydra": composed.hydra_config.hydra}), end="")
    if part != "hydra":
        print(yaml.safe_dump(composed.config.model_dump(), sort_keys=False), end="")


def _print_info(loader: ConfigLoader, overrides: list[str], part: str) -> None:
    loader.hydra_settings(overrides)  # for its short errors
    with loader.hydra() as instance:
        if instance.hydra is not None:
            instance.hydra.show_info(part, loader.config_name, loader.tidy(overrides))
