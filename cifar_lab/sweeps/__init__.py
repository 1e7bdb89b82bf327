"""Multirun: grids and searches, run here or on a cluster, and safe to repeat."""

from cifar_lab.sweeps.driver import sweep

__all__ = ["sweep"]
