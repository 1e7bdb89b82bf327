"""The command line of cifar_lab.train, with Hydra's flags and the shell's completion."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.loading.overrides import GROUPS
from cifar_lab.config.settings import listed_values, schema_fields
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_EXAMPLES = """examples:
  python -m cifar_lab.train +experiment=demo
  python -m cifar_lab.train +experiment=wrn_amp trainer.devices=2
  python -m cifar_lab.train -m optimizer.lr=0.001,0.003 seed=0,1,2
  python -m cifar_lab.train resume=RUN_DIR"""
_INSTALL = r"""_cifar_lab_complete() {
  local line="${COMP_LINE:0:$COMP_POINT}"
  COMPREPLY=()
  [[ $line == *" -m cifar_lab.train "* ]] || return 0
  COMPREPLY=($(COMP_LINE="$line" "${COMP_WORDS[0]}" -m cifar_lab.train -sc query=SHELL 2>/dev/null))
}
complete -o default -o nospace -F _cifar_lab_complete python python3"""
_SHELLS = {"bash": "", "zsh": "autoload -U +X bashcompinit && bashcompinit\n"}
_TARGETS = ("loss._target_", "optimizer._target_", "scheduler._target_")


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
        _print_completion(overrides, parser)
    elif info:
        _print_info(loader, overrides, info)
    elif arguments.cfg:
        _print_config(loader, overrides, arguments.cfg)
    else:
        return Command(loader, overrides, arguments.multirun or "hydra.mode=MULTIRUN" in overrides)
    return None


def candidates(line: str, flags: Sequence[str] = ()) -> list[str]:
    """The ways to go on with the line's last word, each up to the next dot or the =."""
    word = line.rpartition(" ")[2]
    if word.startswith("-"):
        return sorted({flag for flag in flags if flag.startswith(word)})
    folder = re.search(r" (?:--config-dir|-cd)[ =](\S+) ", line)
    loader = ConfigLoader(Path(user_path(folder[1])) if folder else None)
    values = {key: listed_values(field.annotation) for key, field in schema_fields()}
    values |= {key: [] for key in _TARGETS}
    values |= {group: found for group in GROUPS if (found := loader.choices_of(group))}
    key, equals, _ = word.lstrip("+").partition("=")
    plus = word[: len(word) - len(word.lstrip("+"))]
    if equals:
        done = word[: max(word.index("="), word.rfind(",")) + 1]  # a sweep lists several values
        options = [done + value for value in values.get(key, [])]
    else:
        depth = key.count(".") + 1
        options = [plus + "".join(re.findall(r"[^.=]+[.=]", f"{k}=")[:depth]) for k in values]
    return sorted({option for option in options if option.startswith(word)})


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


def _print_completion(words: Sequence[str], parser: argparse.ArgumentParser) -> None:
    action, _, shell = "".join(words).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in _SHELLS:
        raise CifarLabError(
            'Completion is for bash and zsh. Run: eval "$(python -m cifar_lab.train -sc '
            'install=bash)"'
        )
    if action == "install":
        print(_SHELLS[shell] + _INSTALL.replace("SHELL", shell))
    elif action == "uninstall":
        print("complete -r python python3" if shell == "bash" else "compdef -d python python3")
    else:
        flags = re.findall(r"--[\w-]+", parser.format_help())
        for candidate in candidates(os.environ.get("COMP_LINE", ""), flags):
            # To bash, what follows = is a word of its own.
            print(candidate.partition("=")[2] or candidate if shell == "bash" else candidate)
