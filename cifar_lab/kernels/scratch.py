"""Working memory for the kernels, kept from call to call."""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_kept = threading.local()


def scratch(floats: int) -> Tensor:
    """At least this many floats, of any content. The thread's next call gets the same memory."""
    room: Tensor | None = getattr(_kept, "room", None)
    if room is None or room.shape[0] < floats:
        _kept.room = room = None
        size = (4 * floats // _HUGE_PAGE + 2) * _HUGE_PAGE
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"can't allocate {size} bytes for the CPU kernels") from error
        # A transform writes to a hundred planes at once, more pages than the processor tracks.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        _kept.room = room = torch.frombuffer(memory, dtype=torch.float32)
    return room
