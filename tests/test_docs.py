import pkgutil
import re
import shlex

import pytest

from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.sweeps.space import Space
from docs.make_settings import page
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = [*PAGES, *(ROOT / "notebooks").glob("*.ipynb"), *(ROOT / "conf").rglob("*.yaml")]
COMMANDS = sorted(
    {
        command
        for path in TEXTS
        for command in re.findall(
            r"-m cifar_lab\.train ([^`\n#\\\"]+)", path.read_text().replace("\\\n", " ")
        )
    }
)


def test_the_settings_page_is_true_to_the_schema():
    assert (ROOT / "docs" / "settings.md").read_text() == page() + "\n", "run `make docs`"


def test_the_documented_commands_compose(tmp_path):
    assert len(COMMANDS) > 10
    (tmp_path / "experiment").mkdir()
    for name in ("phases", "simclr"):  # tests/end_to_end runs the real ones
        (tmp_path / "experiment" / f"{name}.yaml").write_text("seed: 0")
    loader, saved_run = ConfigLoader(tmp_path), str(ROOT / "tests" / "fixtures" / "run_v1")
    for command in COMMANDS:
        words = shlex.split(command.replace("RUN_DIR", saved_run))
        if "-sc" in words:
            continue
        space = Space.of(loader, [word for word in words if "=" in word])
        assert "-m" in words or not space.varied, command
        grid = [{}] if space.has_intervals else space.grid()
        # Seeds would only repeat the same check.
        for point in {tuple(f"{k}={v}" for k, v in p.items() if k != "seed") for p in grid}:
            loader.compose([*space.fixed, *point])


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", path.read_text()):
        file = path.parent / (target or path.name)
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]
    assert path == PAGES[0] or f"({path.relative_to(ROOT).as_posix()})" in PAGES[0].read_text()


def test_the_python_names_of_the_manual_exist():
    manual = "".join(path.read_text() for path in TEXTS if path.name != "architecture.md")
    names = set(re.findall(r"\bcifar_lab(?:\.\w+)+", manual))
    for module, imported in re.findall(r"from (cifar_lab[\w.]*) import ([\w, ]+)", manual):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    assert {"cifar_lab.fit", "cifar_lab.runs.plots", "cifar_lab.Classifier"} < names
    for name in names:
        pkgutil.resolve_name(name)
