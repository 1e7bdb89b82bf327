import json
import shutil
from copy import deepcopy

import pytest
import yaml

from cifar_lab.config.settings import assign
from tests.helpers import MLP, train
from tests.project import jobs_in_this_process, project  # noqa: F401


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("original"), *MLP)


@pytest.fixture
def copy(original, tmp_path):
    """Copies of a real run, with other settings and scores written in."""

    def make(settings=None, **figures):
        path = tmp_path / "runs" / f"{len(list(tmp_path.glob('runs/*'))):02}"
        shutil.copytree(original.path, path, ignore=shutil.ignore_patterns("*.ckpt"))
        config = deepcopy(original.config)
        for key, value in (settings or {}).items():
            assign(config, key, value)
        (path / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
        (path / "summary.json").write_text(json.dumps(original.summary | figures))
        return path

    return make
