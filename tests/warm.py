"""A Python command in a child of the fork server, which has imported the libraries already."""

import multiprocessing
import os
import pkgutil
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path

from cifar_lab.parallel.processes import start_importing

_ADDRESS = "CIFAR_LAB_TEST_FORK_SERVER"


def start_server():
    """One for the whole session, since its imports cost more than any test's own work."""
    if sys.platform == "linux" and _ADDRESS not in os.environ:
        start_importing()
        os.environ[_ADDRESS] = forkserver._forkserver._forkserver_address
    elif sys.platform == "linux":
        _use_server()


def _use_server():
    """multiprocessing would start another in each worker and each command."""
    server = forkserver._forkserver
    server._forkserver_address = os.environ[_ADDRESS]
    server._forkserver_alive_fd = os.open(os.devnull, os.O_WRONLY)
    server.ensure_running = forkserver.ensure_running = lambda: None


def run_warm(words, cwd, env, stdout, timeout):
    """`words` begin with a module's name or with -c. `stdout` may be a file descriptor."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        elsewhere = stdout and Connection(os.dup(stdout))  # this is how a descriptor travels
        arguments = (words, cwd, env, outputs, elsewhere)
        target = pkgutil.resolve_name(f"{__name__}:_be")  # a run may have imported `tests` anew
        child = multiprocessing.get_context("forkserver").Process(target=target, args=arguments)
        child.start()
        child.join(timeout)
        if child.exitcode is None:
            child.kill()
            raise subprocess.TimeoutExpired(words, timeout)
        return subprocess.CompletedProcess(words, child.exitcode, *map(Path.read_text, outputs))


def _be(words, cwd, env, outputs, elsewhere):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    if elsewhere:
        os.dup2(elsewhere.fileno(), 1)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env)
    _use_server()
    os.chdir(cwd)
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = list(words)
    if words[0] == "-c":
        exec(words[1], {})
    else:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
