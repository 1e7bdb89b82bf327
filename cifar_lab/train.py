"""Train a classifier: python -m cifar_lab.train [+experiment=NAME] [key=value ...]"""

from cifar_lab.config.command import describe_and_exit, parse_command
from cifar_lab.console import short_errors
from cifar_lab.imports import quick_imports


def main() -> None:
    with short_errors():
        command = parse_command()
        describe_and_exit(command)
        composed = command.composer.compose(command.overrides)

        with quick_imports():  # late, so that a typo need not wait for torch
            from cifar_lab.training import run

        run(composed.config, composed.run_dir)


if __name__ == "__main__":
    main()
