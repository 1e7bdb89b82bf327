"""Training. `run` is the one way in, for the command line, sweeps and notebooks alike."""

from cifar_lab.training.session import run

__all__ = ["run"]
