"""One fork server for all workers, ranks, jobs and commands, as its imports cost more than a test.

A few tests start new interpreters instead, and so cover the product's own start of a server.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from pkgutil import resolve_name

from cifar_lab.parallel import processes

_ADDRESS = "CIFAR_LAB_TEST_FORK_SERVER"


class Inheriting(ForkServerProcess):
    """It writes where its parent does, as it would if the parent had started the server."""

    outputs = (1, 2)

    def start(self):
        self.outputs = [Connection(os.dup(each)) for each in self.outputs]  # these can be pickled
        self.address = os.environ[_ADDRESS]
        super().start()
        del self.outputs

    def run(self):
        for descriptor, output in enumerate(self.outputs, 1):
            os.dup2(output.fileno(), descriptor)
            output.close()
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
        _use_server(self.address)
        super().run()


def start_server():
    if _ADDRESS not in os.environ:
        processes._PRELOADED += ["tests.shortcuts", __name__]
        processes.start_importing()
        os.environ[_ADDRESS] = forkserver._forkserver._forkserver_address
    _use_server(os.environ[_ADDRESS])


def _use_server(address):
    server = forkserver._forkserver
    server._forkserver_address = address
    server._forkserver_alive_fd = server._forkserver_alive_fd or os.open(os.devnull, os.O_WRONLY)
    server.ensure_running = forkserver.ensure_running = lambda: None
    processes._CONTEXT.Process = _process


def _process(**arguments):
    return resolve_name(f"{__name__}:Inheriting")(**arguments)  # a run may import `tests` anew


def run_warm(words, cwd, env, stdout, timeout):
    """`words` begin with a module's name or with -c. `stdout` may be a file descriptor."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("stdout", "stderr")]
        with paths[0].open("w") as out, paths[1].open("w") as errors:
            child = _process(target=resolve_name(f"{__name__}:_be"), args=(words, cwd, env))
            child.outputs = (stdout or out.fileno(), errors.fileno())
            child.start()
        child.join(timeout)
        if child.exitcode is None:
            child.kill()
            raise subprocess.TimeoutExpired(words, timeout)
        return subprocess.CompletedProcess(words, child.exitcode, *map(Path.read_text, paths))


def _be(words, cwd, env):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = list(words)
    if words[0] == "-c":
        exec(words[1], {})
    else:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
