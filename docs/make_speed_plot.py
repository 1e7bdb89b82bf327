"""Draw pictures/speed.png from the table of accuracy and time in speed.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
ROW = re.compile(
    r"^\| `(?P<name>\w+)`[^|]*\| \d+ \| (?P<plain>[\d.]+)%[^|]*\|"
    r"(?: (?P<augmented>[\d.]+)%)?[^|]*\| (?P<seconds>[\d,]+) s",
    re.MULTILINE,
)


def main() -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for row in ROW.finditer((DOCS / "speed.md").read_text()):
        seconds, plain = int(row["seconds"].replace(",", "")), float(row["plain"])
        one = axes.scatter(seconds, plain, color="C0")
        if row["augmented"]:
            several = axes.scatter(seconds, float(row["augmented"]), color="C1", marker="^")
        axes.annotate(
            row["name"], (seconds, plain), (0, -14), textcoords="offset points", ha="center"
        )
    axes.set(xscale="log", xlabel="seconds on two cores, in fp32", ylabel="test accuracy (%)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.margins(0.15)
    axes.grid(alpha=0.3, which="both")
    axes.legend([several, one], ["with test-time augmentation", "one view"], loc="lower right")
    figure.savefig(DOCS / "pictures" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
