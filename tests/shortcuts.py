"""Work that every run would repeat, done once. The workers and the fork server import this."""

import copy
from functools import cache
from importlib import metadata

import torch.distributed.algorithms.ddp_comm_hooks  # noqa: F401
from lightning.fabric.utilities import registry

import cifar_lab.sweeps.launchers
import cifar_lab.training.run  # noqa: F401
from cifar_lab.data import load

# Each Trainer and each meeting of ranks looks through all packages, which no test changes.
_ENTRY_POINTS = metadata.entry_points()
registry.entry_points = metadata.entry_points = lambda **wanted: _ENTRY_POINTS.select(**wanted)

_drawn = cache(load.generate_shapes)
load.generate_shapes = lambda *sizes: copy.deepcopy(_drawn(*sizes))
_drawn(150, 31)  # the sizes of helpers.TINY
