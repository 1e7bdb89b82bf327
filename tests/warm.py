"""`python -m MODULE` in a child of the fork server, which has imported the libraries already."""

import multiprocessing
import os
import pkgutil
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from cifar_lab.parallel.processes import start_importing


def run_warm(words, cwd, timeout):
    start_importing()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        arguments = (words, cwd, dict(os.environ), outputs)
        target = pkgutil.resolve_name(f"{__name__}:_be")  # a run may have imported `tests` anew
        child = multiprocessing.get_context("forkserver").Process(target=target, args=arguments)
        child.start()
        child.join(timeout)
        if child.exitcode is None:
            child.kill()
            raise subprocess.TimeoutExpired(words, timeout)
        return subprocess.CompletedProcess(words, child.exitcode, *map(Path.read_text, outputs))


def _be(words, cwd, env, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = list(words)
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)
