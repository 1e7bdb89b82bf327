"""Our own random streams, and the seeds of the global generators that users' code draws from."""

import hashlib
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from cifar_lab.config.hardware.accelerators import ACCELERATORS


def random_stream(seed: int, epoch: int, purpose: str) -> np.random.RandomState:
    """Each purpose has its own stream, so turning one augmentation on changes no other.

    NumPy promises never to change RandomState's numbers, which old runs need to resume exactly.
    """
    return np.random.RandomState([seed, epoch, zlib.crc32(purpose.encode())])


def seed_of(*place: object) -> int:
    text = " ".join(map(str, place))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is not None and device.type in ACCELERATORS:
        ACCELERATORS[device.type].seed(device.index, seed)


@contextmanager
def keeping_random_states() -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
