import shlex
import sys
import tomllib

import pytest

from cifar_lab.errors import CifarLabError, require_extra
from tests.helpers import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", ["onnx", "search", "wandb"])
def test_a_missing_extra_gives_the_command_that_installs_its_packages(extra):
    with pytest.raises(CifarLabError, match="needs no_such_module") as raised:
        require_extra(extra, "This", "no_such_module")
    words = shlex.split(str(raised.value).partition("Run: ")[2])
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert sorted(words[4:]) == sorted(EXTRAS[extra])
