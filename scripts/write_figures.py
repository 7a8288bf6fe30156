"""Rewrites the tables of docs/performance.md and the README from what `topi-ext bench` stored in benchmarks/."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

ROOT = Path(__file__).parents[1]
VARIANTS = [(dtype, layout) for dtype in ("float16", "float32") for layout in ("channels_first", "channels_last")]
FAMILIES = {
    "grouped2d": "Depthwise and grouped conv2d",
    "grouped3d": "Depthwise and grouped conv3d",
    "resize": "Resize",
    "deform": "Deformable convolution",
    "repeatable": "Deformable convolution, deterministic",
    "roi": "ROIAlign",
    "dense2d": "Dense conv2d",
    "dense3d": "Dense conv3d",
    "transposed": "Transposed conv3d",
}
Row = dict[str, str]


def grouped(rows: Iterable[Row], key: Callable[[Row], object]) -> dict[object, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def ratios(rows: Iterable[Row], above: str, below: str) -> list[float]:
    return [float(row[f"{above}_us"]) / float(row[f"{below}_us"]) for row in rows]


def table(titles: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *lines))


def summary(families: dict[object, list[Row]]) -> str:
    def cells(rows: list[Row]) -> list[str]:
        if not rows:
            return ["", ""]
        gains, over_floor = ratios(rows, "peer", "ours"), statistics.geometric_mean(ratios(rows, "ours", "floor"))
        return [f"**{statistics.geometric_mean(gains):.1f}x** (worst {min(gains):.2f}x)", f"{over_floor:.1f}"]

    lines = []
    for family, rows in families.items():
        halves = grouped(rows, lambda row: row["pass"] == "forward")
        lines.append([FAMILIES[family], *cells(halves[False]), *cells(halves[True])])
    return table(["Family", "Backward speed-up", "Time / floor", "Forward speed-up", "Time / floor"], lines)


def details(rows: list[Row]) -> str:
    lines = []
    for (name, pass_name), same in grouped(rows, lambda row: (row["name"], row["pass"])).items():
        found = {(row["dtype"], row["layout"]): row for row in same}
        cells = [f"{float(found[v]['ours_us']):.0f} / {float(found[v]['peer_us']):.0f}" for v in VARIANTS]
        lines.append([name, pass_name, *cells])
    return table(
        ["Layer", "Pass", *(f"{dtype} {layout.removeprefix('channels_')}" for dtype, layout in VARIANTS)], lines
    )


def main() -> None:
    rows = csv.DictReader((ROOT / "benchmarks/h100.csv").read_text().splitlines())
    measured = grouped(rows, lambda row: row["family"])
    families = {family: measured[family] for family in FAMILIES if family in measured}
    parts = {
        "summary": summary(families),
        "layers": "\n\n".join(f"### {FAMILIES[family]}\n\n{details(rows)}" for family, rows in families.items()),
    }
    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        marked = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
        page.write_text(re.sub(marked, lambda m: f"{m[1]}{parts[m[2]]}\n{m[3]}", page.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
