"""Run directories: their format, and their analysis. Nothing here imports Lightning."""

from cifar_lab.runs.run import Run, load_run

__all__ = ["Run", "load_run"]
