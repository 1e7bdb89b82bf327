"""Train a classifier: python -m cifar_lab.train [-m] [+experiment=NAME] [key=value ...]"""

from cifar_lab.config.loading.command import parse_command
from cifar_lab.console import short_errors
from cifar_lab.imports import quick_imports


def main() -> None:
    with short_errors():
        command = parse_command()
        if command and command.multirun:
            with quick_imports():
                from cifar_lab.sweeps import sweep
            sweep(command.loader, command.overrides)
        elif command:
            composed = command.loader.compose_run(command.overrides)
            with quick_imports():  # late, so that a typo need not wait for torch
                from cifar_lab.training.run import run
            run(composed.config, composed.run_dir, notices=composed.notices)


if __name__ == "__main__":
    main()
