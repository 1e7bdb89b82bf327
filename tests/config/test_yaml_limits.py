import os

import pytest

from cifar_lab import fit
from cifar_lab.config.loading.compose import ConfigLoader, compose
from cifar_lab.config.loading.saved import check_readable_when_saved, read_settings
from cifar_lab.config.settings import parse_config
from cifar_lab.errors import CifarLabError


def chained(count, value):
    lines = [f"a{n}: &a{n} {value.format(f'*a{n - 1}')}" for n in range(1, count)]
    return "\n".join(["a0: &a0 1", *lines])


HOSTILE = {
    "nested": ("a: " + "[" * 3000 + "]" * 3000, "32 levels"),
    "nested by aliases": (chained(100, "[{}]"), "32 levels"),
    "holding itself": ("a: &loop [*loop]", "&loop holds itself"),
    "multiplied": (chained(12, "[" + "{0}, " * 9 + "{0}]"), "20,000 values"),
    "large": ("#" * 2**21, "1 MB"),
}
READERS = {
    "experiment": lambda folder: compose("+experiment=config", config_dir=folder.parent),
    "main config": lambda folder: ConfigLoader(config_path=folder).compose([]),
    "saved run": read_settings,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", HOSTILE)
def test_yaml_past_a_limit_is_refused(tmp_path, kind, reader):
    text, words = HOSTILE[kind]
    (folder := tmp_path / "experiment").mkdir()
    (folder / "config.yaml").write_text(text)
    with pytest.raises(CifarLabError, match=words):
        READERS[reader](folder)


def test_ordinary_anchors_work(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "optimizer:\n  biases: &rates {lr: 0.5}\n  matrices: *rates\n"
    (tmp_path / "experiment" / "own.yaml").write_text(text)
    assert compose("+experiment=own", config_dir=tmp_path).optimizer.matrices.lr == 0.5


def test_a_config_that_could_not_be_read_back_is_refused_before_it_trains(tmp_path):
    settings = {"model": {"_target_": "torch.nn.Identity", "notes": "x" * 2**20}}
    with pytest.raises(CifarLabError, match="limit of 1 MB"):
        fit(settings, f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_a_path_that_is_not_utf_8_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(os, "getcwd", lambda: "/caf\udce9")
    with pytest.raises(CifarLabError, match=r"caf\\xe9/labels.csv is not UTF-8"):
        check_readable_when_saved(parse_config({"data": {"labels": "labels.csv"}}))


def test_a_syntax_error_names_its_file(tmp_path):
    (tmp_path / "config.yaml").write_text("a: [1\n")
    with pytest.raises(CifarLabError, match=r'in ".*config.yaml", line 1'):
        read_settings(tmp_path)


@pytest.mark.parametrize("value", ["'{0}{0}'", "['{0}', '{0}']"])
@pytest.mark.parametrize("name", ["${{model.a{}}}", "${{oc.select:model.a{},0}}"])
def test_interpolations_that_multiply_are_refused(tmp_path, value, name):
    lines = ["model:", "  a0: " + "x" * 10_000]
    lines += [f"  a{n + 1}: {value.format(name.format(n))}" for n in range(8)]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "own.yaml").write_text("\n".join(lines))
    with pytest.raises(CifarLabError, match="larger than 2 MB"):
        compose("+experiment=own", config_dir=tmp_path)
    assert compose("seed=${trainer.max_epochs}").seed == 5
