"""Tab completion. Hydra's own works only for a script with `@hydra.main`, not for `python -m`."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from cifar_lab.config.choices import GROUPS
from cifar_lab.config.compose import ConfigLoader
from cifar_lab.config.settings import listed_values, schema_fields
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path

_INSTALL = r"""_cifar_lab_complete() {
  local line="${COMP_LINE:0:$COMP_POINT}"
  COMPREPLY=()
  [[ $line == *" -m cifar_lab.train "* ]] || return 0
  COMPREPLY=($(COMP_LINE="$line" "${COMP_WORDS[0]}" -m cifar_lab.train -sc query=SHELL 2>/dev/null))
}
complete -o default -o nospace -F _cifar_lab_complete python python3"""
_SHELLS = {"bash": "", "zsh": "autoload -U +X bashcompinit && bashcompinit\n"}
_TARGETS = ("loss._target_", "optimizer._target_", "scheduler._target_")


def print_completion(words: Sequence[str], parser: argparse.ArgumentParser) -> None:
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
