import functools

import pytest
import torch

from cifar_lab.kernels import batch_norm, library, stem, winograd


@pytest.fixture(autouse=True)
def kernels_can_run():
    if not (library.suits_this_cpu() and library.has_compiler()):
        pytest.skip("needs Linux, AVX2 or NEON, and a C compiler")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def unloaded(monkeypatch):
    """As in a new process, where no library is loaded yet."""
    fresh = functools.cache(library.library.__wrapped__)
    for module in (batch_norm, stem, winograd):
        monkeypatch.setattr(module, "library", fresh)
    monkeypatch.setattr(winograd, "_kernels", functools.cache(winograd._kernels.__wrapped__))
    monkeypatch.setattr(library, "_failed_compilers", set())
