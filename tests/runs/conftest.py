import json
import shutil

import pytest
import yaml

from cifar_lab.config.settings import assign
from tests.helpers import MLP, train
from tests.project import project  # noqa: F401


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("original"), *MLP)


@pytest.fixture
def copy(original, tmp_path):
    """Copies of a real run, with other settings and scores written in."""

    def make(settings=None, **figures):
        path = tmp_path / "runs" / f"{len(list(tmp_path.glob('runs/*'))):02}"
        shutil.copytree(original.path, path, ignore=shutil.ignore_patterns("*.ckpt"))
        config = yaml.safe_load((path / "config.yaml").read_text())
        for key, value in (settings or {}).items():
            assign(config, key, value)
        (path / "config.yaml").write_text(yaml.safe_dump(config))
        (path / "summary.json").write_text(json.dumps(original.summary | figures))
        return path

    return make
