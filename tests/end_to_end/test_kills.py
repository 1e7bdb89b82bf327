import random
import shlex

import pytest

from benchmarks.differences import differences
from benchmarks.soak import BLOWS, RECIPE, last_row, strike
from cifar_lab.config.loading.compose import compose
from cifar_lab.runs import load_run
from cifar_lab.training.run import run
from tests.helpers import checkpoint_of, resume


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_killed_runs_end_like_calm_ones(tmp_path, devices):
    recipe = [*RECIPE, f"trainer.devices={devices}", "trainer.max_steps=45"]
    struck, dice = tmp_path / "struck é", random.Random(devices)
    arguments = [*recipe, f"hydra.run.dir={struck}"]
    # Signals that stop a run in order take one path. test_machines.py has the other three.
    for blow in ("SIGINT" if devices == 2 else "SIGTERM", *BLOWS[-2:]):
        output = strike(arguments, struck, blow, dice)
        assert "Traceback" not in output
        assert load_run(struck).status == "interrupted"
        if "KILL" not in blow:
            assert checkpoint_of(struck)["global_step"] == last_row(struck)
            arguments = shlex.split(output.splitlines()[-1])[3:]  # the command that it printed
    resume(struck)
    assert differences(struck, run(compose(*recipe), tmp_path / "calm").path) == []
    assert not list(struck.rglob("*.staged"))
