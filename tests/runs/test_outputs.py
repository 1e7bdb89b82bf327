import csv
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from cifar_lab import report
from cifar_lab.runs import load_run, plots
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.predictions import write_predictions
from cifar_lab.runs.reports.page import write_figures, write_html
from cifar_lab.runs.reports.paper import as_latex, as_markdown
from cifar_lab.runs.reports.terminal import as_text
from tests.helpers import command

NAMES = [
    "a_b 50% R&D #1", r"\input{secret}", "[x] *y* `z` | <b>~^$", "--> café", "猫\nþ",
    "www.a.org ![i](b)",
]  # fmt: skip


def read_page(text):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(text)
    return tags, texts


@pytest.fixture
def odd_names(copy, tmp_path):
    for number, name in enumerate(NAMES):
        for seed in range(2):
            figures = {"test_accuracy": 0.9 - number / 100 + seed / 500, "total_seconds": 1234.5}
            figures |= {"parameters": 999_600, "flops": 81_234_567 if number else None}
            copy({"name": name, "optimizer.lr": number + 1, "seed": seed}, **figures)
    return compare(load_runs(tmp_path))


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext",
)
def test_the_latex_table_compiles_and_keeps_names_as_text(odd_names, tmp_path):
    (tmp_path / "secret.tex").write_text("LEAKED")
    (tmp_path / "table.tex").write_text(as_latex(odd_names))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\pdfpagewidth=40cm\begin{document}\input{table}\end{document}"
    )
    latex = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    done = subprocess.run(latex, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "paper.pdf", "-"], text=True)
    for words in ("50% R&D #1", r"\input{secret}", "[x] *y*", "-->", r"\u732b\n\xfe", "90.10"):
        assert words in text
    assert "LEAKED" not in text


def test_a_latex_row_has_sensible_digits(odd_names, original):
    ensemble = f"{100 * original.summary['test_accuracy']:.2f}"  # of two copies of one run
    rows = [line.split(" & ") for line in as_latex(odd_names).splitlines() if line[0] != "%"]
    assert rows[4][:3] == [r"a\_b 50\% R\&D \#1", "2", r"90.10 $\pm$ 0.14"]
    assert rows[4][3:] == ["baseline", ensemble, "1.00 M", "--", r"1,234 \\"]
    assert rows[5][3:-1] == ["$-$1.00 [$-$16.45, $+$14.45]", ensemble, "1.00 M", "81.2 M"]
    assert "corrected for 5 comparisons" in rows[-2][0]


def test_the_markdown_table_keeps_names_as_text(odd_names):
    tags, texts = read_page(MarkdownIt().enable("table").render(as_markdown(odd_names)))
    assert {tag for tag, _ in tags} == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    assert {name.replace("\n", r"\n") for name in NAMES} < set(texts)
    assert "90.10 ± 0.14" in texts


@pytest.mark.parametrize("length", [1, 9, 14, 30])
@pytest.mark.parametrize("metric", ["test_accuracy", "peak_memory_bytes"])
def test_the_terminal_gets_80_columns_and_whole_numbers(copy, tmp_path, length, metric):
    for number in range(4):
        settings = {"name": "猫" * length + str(number // 2), "seed": number % 2}
        figures = {"test_accuracy": 0.1 + number**2 / 50, "test_accuracy_tta": 0.5}
        copy(settings, peak_memory_bytes=10**10 + number**2 * 10**8, **figures)
    comparison = compare(load_runs(tmp_path), metric)
    text, row = as_text(comparison), comparison.table.iloc[1]
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "猫" * length + "1" in text
    scale, digits = (100, 2) if metric == "test_accuracy" else (1, 0)
    for column in ("mean", "low", "high", "difference", "corrected_low", "corrected_high"):
        assert re.search(rf"[ +]{scale * row[column]:.{digits}f}\s", text)


def test_the_report_keeps_names_as_text(copy, tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", r"$\broken{$"]
    for name in names:
        copy({"model.name": name})
    page, table = tmp_path / "report.html", tmp_path / "report.csv"
    done = command("cifar_lab.report", tmp_path / "runs", "--html", page, "--csv", table)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(name in done.stdout for name in names)
    cells = {row["model.name"] for row in csv.DictReader(table.read_text().splitlines())}
    assert cells == {names[0], "'=1+1", names[2]}
    tags, texts = read_page(page.read_text())
    assert names[0] in texts
    assert "script" not in dict(tags)
    linked = [a for _, a in tags if "src" in a or "href" in a]
    assert {a["src"][:14] for a in linked} == {"data:image/png"}
    described = [a["alt"] for a in linked]
    assert (len(described), described.count("mistake")) == (7 + 3 * 8, 3 * 8)


@pytest.mark.filterwarnings("error")
def test_every_group_has_its_own_errors_whatever_its_classes_are_called(copy, original, tmp_path):
    classes = ("猫", "caf\udce9", "<i>", *original.predictions.classes[3:])
    labels = original.predictions.labels
    for lr, said in enumerate([labels, np.where(labels == 0, 1, labels), None], 1):
        logits = np.eye(10)[said] if said is not None else np.full((len(labels), 10), np.nan)
        path = copy({"optimizer.lr": lr})
        write_predictions(path, replace(original.predictions, classes=classes, logits=logits))
    write_html(compare(load_runs(tmp_path)), tmp_path / "page.html")
    sections = (tmp_path / "page.html").read_text().split("<details")[1:]
    perfect, confused, diverged = (read_page(section)[1] for section in sections)
    assert "No test image was mistaken." in perfect
    worst = confused.index("most often taken for") + 1
    assert confused[worst : worst + 3] == ["猫", "0.0%", r"caf\xe9 (100.0%)"]
    assert "<i>" in confused
    assert "diverged" in " ".join(diverged)
    figure = plots.confusion(load_run(path.with_name("01")))
    figure.savefig(tmp_path / "confusion.pdf")
    assert [t.get_text() for t in figure.axes[0].get_yticklabels()][:2] == [r"\u732b", r"caf\xe9"]


def test_figures_stay_in_their_folder_and_one_that_cannot_be_drawn_is_named(copy, tmp_path, capsys):
    (copy({"name": "../up"}) / "predictions.npz").unlink()
    write_figures(compare(load_runs(tmp_path)), tmp_path / "figures")
    files = sorted(tmp_path.rglob("*.pdf"))
    assert {file.parent.name for file in files} == {"figures"}
    assert [file.stem for file in files] == [
        "accuracy_against_time",
        "costs",
        "curves",
        "metric",
        "rates",
    ]
    assert all(b"/Type3" not in file.read_bytes() for file in files)
    assert "No 1-..-up_confusion.pdf" in capsys.readouterr().out


def test_a_file_that_cannot_be_written_is_a_short_error(copy, tmp_path, capsys, monkeypatch):
    arguments = ["--latex", tmp_path / "t.tex", "--markdown", tmp_path / "t.tex" / "t.md"]
    monkeypatch.setattr(sys, "argv", ["report", *map(str, [copy(), *arguments])])
    with pytest.raises(SystemExit, match="1"):
        report.main()
    assert r"\begin{tabular}" in (tmp_path / "t.tex").read_text()
    assert capsys.readouterr().err.startswith("Error: Cannot write")
