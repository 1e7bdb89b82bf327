"""The code and the commands of the manual's pages, run as they stand but on a few images."""

import copy
import re
import shlex

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.results import read
from cifar_lab import Batch, fit
from tests.helpers import MLP, ROOT, TINY, in_process, largest_gap, own, train, weights_of

IDEAS = (ROOT / "docs" / "ideas.md").read_text()
FILES = dict(re.findall(r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", IDEAS, re.DOTALL))
COMMANDS = re.findall(r"^python -m cifar_lab\.train (.*)", IDEAS.replace("\\\n", ""), re.MULTILINE)


@pytest.fixture(scope="module")
def page_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    train(folder / "RUN_DIR", *MLP, "average.decay=0.5")
    return folder


@pytest.fixture
def in_folder(page_folder, monkeypatch):
    monkeypatch.chdir(page_folder)
    monkeypatch.syspath_prepend(page_folder)


def test_the_first_page_leads_to_a_verdict(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "getting-started.md").read_text().partition("## Other ways")[0]
    (tmp_path / "rare.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    sweep, report = re.findall(r"^python -m (.*)", page.replace("\\\n", ""), re.MULTILINE)
    stored = read()["first_verdict"]
    assert sweep.split() == stored["command"].replace("\\\n", "").splitlines()[3].split()[2:-2]

    small = (*MLP, "data.test_size=50", "trainer.max_steps=2", "logger.curves=false")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    in_process(*sweep.replace(",2,3,4", "").split(), *small)
    capsys.readouterr()
    in_process(*report.split())
    said = capsys.readouterr().out.splitlines()
    shown = stored["output"].splitlines()
    assert [line.split()[:1] for line in said[:10]] == [line.split()[:1] for line in shown]
    assert re.search(r"(higher|lower|within noise) +2", said[9])
    assert "rare.adjusted_loss" in (tmp_path / "outputs" / "rare.html").read_text()


def test_each_idea_is_short_and_uses_the_public_names_alone():
    assert {"focal.py", "sam.py", "shuffle.py", "distill.py"} < FILES.keys()
    for text in FILES.values():
        assert len(text.splitlines()) <= 25
        assert not re.search(r"cifar_lab\.\w|\._[a-z]", text)


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[:40])
def test_a_command_of_the_ideas_page_trains(in_folder, tmp_path, line):
    words = shlex.split(line)
    folder = words.pop(1) if words[0] == "--config-dir" else None
    overrides = [word for word in words if "=" in word]
    small = MLP if not folder and "model." not in line else ()
    brief = ("trainer.max_steps=3", f"hydra.run.dir={tmp_path}")
    done = fit(*TINY, *small, *overrides, *brief, config_dir=folder)
    assert (done.status, done.summary["steps"]) == ("finished", 3)


def test_sam_and_distillation_work_on_two_ranks(in_folder, tmp_path):
    distill = own("module", "distill.Distill", teacher="RUN_DIR")
    for name, idea in (("sam", own("module", "sam.SAM")), ("distill", distill)):
        recipe = (*MLP, *idea, "trainer.precision=64", "model.gradient_checkpointing=true")
        alone = train(tmp_path / name, *recipe, "trainer.accumulate_grad_batches=2")
        ranks = train(tmp_path / f"{name}2", *recipe, "trainer.devices=2")
        assert largest_gap(weights_of(alone.path), weights_of(ranks.path)) < 1e-10
    teacher = {k: v for k, v in weights_of(ranks.path).items() if k.startswith("teacher.")}
    taught = {f"teacher.{key}": value for key, value in weights_of("RUN_DIR").items()}
    assert largest_gap(teacher, taught) == 0


def test_the_pages_sam_and_focal_loss_are_the_papers(in_folder):
    from focal import focal_loss
    from sam import SAM

    torch.manual_seed(0)
    network, images, labels = nn.Linear(5, 3), torch.randn(8, 5), torch.arange(8) % 3
    true = network(images).softmax(1)[range(8), labels]
    expected = -((1 - true) ** 2 * true.log()).mean()
    torch.testing.assert_close(focal_loss(network(images), labels), expected)

    twin = copy.deepcopy(network)
    SAM(network, rho=0.5).compute_loss(network(images), Batch(images, labels)).backward()
    functional.cross_entropy(twin(images), labels).backward()
    norm = torch.cat([p.grad.flatten() for p in twin.parameters()]).norm()
    torch.optim.SGD(twin.parameters(), 0.5 / norm.item(), maximize=True).step()
    twin.zero_grad()
    functional.cross_entropy(twin(images), labels).backward()
    torch.testing.assert_close(network.weight.grad, twin.weight.grad)


def test_the_python_page_runs(tmp_path, monkeypatch):
    text = (ROOT / "docs" / "python.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    tiny = '"data=shapes", "data.train_size=200", "data.test_size=20", "data.batch_size=60"'
    tiny += ', "model=resmlp", "model.width=8", "logger.curves=false"'
    code = code.replace('"+experiment=demo"', f'{tiny}, "trainer.max_epochs=1"')
    code = code.replace('"max_epochs": 1}}', f'"max_steps": 1}}}}, {tiny}')
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert len(list(tmp_path.glob("outputs/*/*/summary.json"))) == 3
    assert names["logits"].shape == (1, 10)
