import os

os.environ["OMP_NUM_THREADS"] = "1"  # equal rounding everywhere, and a core for each test process
os.environ["OMP_WAIT_POLICY"] = "passive"  # where a test asks for more threads than it has cores
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile the package again

import gc
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.helpers")
gc.disable()  # until the imports are over
ACCELERATOR = os.environ.get("CIFAR_LAB_TEST_ACCELERATOR", "cuda")
COLLECTED = {}


@pytest.fixture(autouse=True, scope="session")
def private_folders(tmp_path_factory):
    """No test sees the user's data or cache. The workers of a session share their kernels."""
    folder, session = tmp_path_factory.mktemp("cache"), tmp_path_factory.getbasetemp()
    kernels = (session.parent if "PYTEST_XDIST_WORKER" in os.environ else session) / "kernels"
    kernels.mkdir(exist_ok=True)
    if sys.platform == "linux":  # only it has kernels, and on Windows a link needs a privilege
        (folder / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CIFAR_LAB_CACHE", str(folder))
        patch.setattr(os, "fsync", os.fstat)  # no test cuts the power, so none waits for the disk
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("CIFAR_LAB_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    root = os.environ.get("CIFAR_LAB_TEST_DATA")
    if not root:
        pytest.skip("set CIFAR_LAB_TEST_DATA to a copy of CIFAR-10 to run this")
    return Path(root)


def pytest_sessionstart():
    if sys.platform == "linux":
        from tests.warm import start_server

        start_server()


def pytest_collection_finish():
    import tests.shortcuts  # noqa: F401

    COLLECTED.update((name, module) for name, module in sys.modules.items() if name[:5] == "tests")
    gc.freeze()
    gc.set_threshold(50_000)  # at the default, collecting takes about a tenth of the tests' time
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """To a run, `tests` is a user's package, which it imports anew when a part has changed."""
    sys.modules.update(COLLECTED)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        from cifar_lab.config.hardware.accelerators import ACCELERATORS

        needed = marker.args[0] if marker.args else 1
        if ACCELERATOR != "cpu" and ACCELERATORS[ACCELERATOR].count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")
