"""results.yaml holds every published figure, as the output of the command that measured it.

python -m benchmarks.results NAME ...

This runs those entries' commands from the checkout, and stores what they print. `make docs` then
carries the figures into the pages, the plot and the experiments' headings.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import yaml

from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.kernels.amx import has_amx
from cifar_lab.text import plural

FILE = Path(__file__).with_name("results.yaml")
Results = dict[str, dict[str, str]]
"""By name, a `command`, its `output`, the `machine`, and perhaps a `note` for the reader."""


class _Dumper(yaml.SafeDumper):
    """Keeps the lines of a table as lines."""


_Dumper.add_representer(
    str, lambda to, text: to.represent_scalar("tag:yaml.org,2002:str", text, "|" * ("\n" in text))
)


def read(file: Path = FILE) -> Results:
    results: Results = yaml.safe_load(file.read_text())
    return results


def machine() -> str:
    hardware = resolve_hardware(TrainerConfig())
    name = hardware.device_name.replace("(R)", "").replace(" Processor", "")
    name = name.replace(")", ", AMX)") if has_amx() and not hardware.gpus else name
    return name if hardware.gpus else f"{plural(hardware.threads, 'core')} of {name}"


def record(name: str, file: Path = FILE) -> str:
    """A command that fails leaves the old figures."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["sh", "-ec", read(file)[name]["command"]]
    output = subprocess.check_output(
        command, cwd=FILE.parents[1], env=os.environ | {"PATH": path}, text=True
    )
    results = read(file)
    results[name]["output"] = "".join(f"{line.rstrip()}\n" for line in output.splitlines())
    results[name]["machine"] = machine()
    file.write_text(yaml.dump(results, Dumper=_Dumper, sort_keys=False, width=1000))
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(read()))
    for name in parser.parse_args().names:
        print(record(name))


if __name__ == "__main__":
    main()
