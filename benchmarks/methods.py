"""An example of docs/methods.md, run as it stands, and the comparison that it ends with.

python -m benchmarks.methods WORD [overrides ...]

WORD is one from the example's title. The overrides go to every training command.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.fresh import CHECKOUT

PAGE = (CHECKOUT / "docs" / "methods.md").read_text()
SECTIONS = {text.partition("\n")[0]: text for text in PAGE.split("\n## ")[1:]}


def files_of(title: str) -> dict[str, str]:
    return dict(re.findall(r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", SECTIONS[title], re.DOTALL))


def write_files(title: str, folder: Path) -> None:
    for name, text in files_of(title).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commands_of(title: str) -> list[list[str]]:
    """The words after `python`."""
    lines = re.findall(r"^python (.*)", SECTIONS[title].replace("\\\n", ""), re.MULTILINE)
    return list(map(shlex.split, lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    titles = [title for title in SECTIONS if options.word.lower() in title.lower().split()]
    if len(titles) != 1:
        parser.error(f"give a word that is in just one of these: {'; '.join(SECTIONS)}")
    with tempfile.TemporaryDirectory() as folder:
        write_files(titles[0], Path(folder))
        for words in commands_of(titles[0]):
            further = options.overrides if "cifar_lab.train" in words else []
            command = [sys.executable, *words, *further]
            printed = subprocess.check_output(command, cwd=folder, text=True)
    tables, verdict, rest = printed.replace(f"{folder}/", "").partition("verdict")
    print(tables + verdict + rest.partition("\n\n")[0])  # the costs follow


if __name__ == "__main__":
    main()
