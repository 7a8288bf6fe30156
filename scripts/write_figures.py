"""Rewrites the tables and the chart of the docs and the README from the results stored in benchmarks/."""

import csv
import functools
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from topi_ext.autotvm import record
from topi_ext.autotvm.shipped import shipped_folder
from topi_ext.cli.workload_file import Selection, read_rows

ROOT = Path(__file__).parents[1]
VARIANTS = [(dtype, layout) for dtype in ("float16", "float32") for layout in ("channels_first", "channels_last")]
FAMILIES = {
    "grouped2d": "Depthwise and grouped conv2d",
    "grouped3d": "Depthwise and grouped conv3d",
    "resize": "Resize",
    "deform": "Deformable convolution",
    "repeatable": "Deformable convolution, deterministic",
    "roi": "ROIAlign",
    "grid": "Grid sampling",
    "attention": "Deformable attention",
    "batchnorm": "Batch norm",
    "groupnorm": "Group, instance and layer norm",
    "pool": "Pooling and padding",
    "dense2d": "Dense conv2d",
    "dense3d": "Dense conv3d",
    "transposed": "Transposed conv3d",
}
RUNS = ("h100.csv", "h100_norm_pool.csv", "h100_sampling.csv")
OTHER_RUNS = {
    "h100_norm_pool_bfloat16.csv": "bfloat16",
    "h100_norm_pool_compiled.csv": "float16, and the peer may use `torch.compile`",
    "h100_sampling_deterministic.csv": "Deterministic, where the peer is not",
}
DEVICE = "NVIDIA H100 80GB HBM3"
DENSE = ("dense2d", "dense3d")
BESIDE_CUDNN = (*DENSE, "transposed")
MEANS = ("Backward speed-up", "Time / floor", "Forward speed-up", "Time / floor")
Measurement = dict[str, str]


def grouped(rows: Iterable[Measurement], key: Callable[[Measurement], object]) -> dict[object, list[Measurement]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def ratios(rows: Iterable[Measurement], above: str, below: str) -> list[float]:
    return [float(row[f"{above}_us"]) / float(row[f"{below}_us"]) for row in rows]


def halves(rows: list[Measurement]) -> dict[object, list[Measurement]]:
    return grouped(rows, lambda row: "forward" if row["pass"] == "forward" else "backward")


def table(titles: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *lines))


def means(rows: list[Measurement]) -> list[str]:
    """The cells under `MEANS`."""

    def cells(some: list[Measurement]) -> list[str]:
        if not some:
            return ["", ""]
        gains, over_floor = ratios(some, "peer", "ours"), statistics.geometric_mean(ratios(some, "ours", "floor"))
        return [f"**{statistics.geometric_mean(gains):.1f}x** (worst {min(gains):.2f}x)", f"{over_floor:.1f}"]

    return [*cells(halves(rows)["backward"]), *cells(halves(rows)["forward"])]


def other_conditions() -> str:
    lines = (
        [FAMILIES[family], condition, *means(rows)]
        for name, condition in OTHER_RUNS.items()
        for family, rows in grouped(stored(name), lambda row: row["family"]).items()
    )
    return table(["Family", "Condition", *MEANS], lines)


def summary(families: dict[object, list[Measurement]]) -> str:
    lines = ([FAMILIES[family], *means(rows)] for family, rows in families.items())
    dense = [short(row["implementation"]) for family in DENSE for row in families[family]]
    return (
        table(["Family", *MEANS], lines)
        + f"\n\nAll these layers are tuned. Of the {len(dense)} dense rows, {dense.count('cuDNN')} "
        "run cuDNN's kernel, which beat ours."
    )


def draw(families: dict[object, list[Measurement]], path: Path) -> None:
    figure = Figure((9, 0.42 * len(families)), layout="constrained")
    panels = {"Speed-up over the peer": ("peer", "ours"), "Time over the card's floor": ("ours", "floor")}
    for axes, (title, columns) in zip(figure.subplots(1, 2, sharey=True), panels.items()):
        for shift, half in ((-0.2, "backward"), (0.2, "forward")):
            means = {
                position + shift: statistics.geometric_mean(ratios(chosen, *columns))
                for position, rows in enumerate(families.values())
                if (chosen := halves(rows)[half])
            }
            axes.bar_label(axes.barh(list(means), list(means.values()), 0.4, label=half), fmt=" %.1fx", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=title, xticks=[], xmargin=0.12, ylim=(len(families) - 0.5, -0.5))
        axes.set_yticks(range(len(families)), [FAMILIES[family] for family in families])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # Small, and the same each time.
        figure.savefig(path, metadata={"Date": None})


def short(implementation: str) -> str:
    is_cudnn = implementation == "stock" or "cudnn" in implementation  # The first is PyTorch's call of it.
    return "cuDNN" if is_cudnn else re.sub(r"conv_|_weight|\.cuda", "", implementation)


@functools.cache
def own_best() -> dict[str, record.Record]:
    """By a row's label, the fastest shipped record that is not cuDNN's."""
    shipped = (one for log in shipped_folder(DEVICE).glob("conv*.jsonl") for one in record.load_from_file(log))
    own = record.best_records(one for one in shipped if short(one.input.config.implementation) != "cuDNN")
    by_key = {one.input.key[1]: one for one in own}
    selection = Selection(
        re.compile("|".join(BESIDE_CUDNN)), *(sorted(set(axis)) for axis in zip(*VARIANTS)), None, True
    )
    return {
        row.label: by_key[row.workloads[0].plain.key]
        for row in read_rows(ROOT / "benchmarks/workloads.json", selection)
    }


def cell(row: Measurement) -> str:
    text = f"{float(row['ours_us']):.0f} / {float(row['peer_us']):.0f}"
    if row["family"] not in BESIDE_CUDNN:
        return text
    if (winner := short(row["implementation"])) != "cuDNN":
        return f"{text} {winner}"
    inp, result = own_best()[" ".join(row[column] for column in ("name", "pass", "dtype", "layout"))]
    return f"{text} cuDNN ({short(inp.config.implementation)} {result.seconds * 1e6:.0f})"


def details(rows: list[Measurement]) -> str:
    lines = []
    for (name, pass_name), same in grouped(rows, lambda row: (row["name"], row["pass"])).items():
        found = {(row["dtype"], row["layout"]): row for row in same}
        lines.append([name, pass_name, *(cell(found[one]) if one in found else "" for one in VARIANTS)])
    return table(
        ["Layer", "Pass", *(f"{dtype} {layout.removeprefix('channels_')}" for dtype, layout in VARIANTS)], lines
    )


def step_tables(rows: list[dict[str, Any]]) -> dict[str, str]:
    """From what `measure_models.py` stored."""

    def of_stage(stage: str, titles: list[str], cells: Callable[[dict[str, Any]], list[str]]) -> str:
        eager = (row for row in rows if row["stage"] == stage and not row["compile"])
        lines = ([row["model"], "first" if row["channels_first"] else "last", *cells(row)] for row in eager)
        return table(["Model", "Channels", *titles], lines)

    def pair(sides: dict[str, float]) -> str:
        return f"{sides['ours']} / {sides['stock']}"

    def by_kind(row: dict[str, Any]) -> list[str]:
        return [pair({side: row[side][kind] for side in ("ours", "stock")}) for kind in ("busy", "conv", "norm")]

    timed = (row for row in rows if row["stage"] == "time" and not row["compile"])
    gains = {(row["model"], row["channels_first"]): f"{row['speed_up']:.2f}x" for row in timed}
    models = dict.fromkeys(model for model, _ in gains)
    by_layout = ([model, *(gains.get((model, first), "") for first in (True, False))] for model in models)
    return {
        "models": table(["Model", "Channels first", "Channels last"], by_layout),
        "steps": of_stage("time", ["Milliseconds", "Peak MiB"], lambda row: [pair(row["ms"]), pair(row["peak_mib"])]),
        "kinds": of_stage("profile", ["All kernels", "Convolution", "Normalisation"], by_kind),
    }


def relax_table(rows: list[dict[str, Any]]) -> str:
    """From what `measure_relax.py` stored."""

    def cells(row: dict[str, Any]) -> list[str]:
        ms, layout = row["ms"], "first" if row["channels_last"] is False else "last"
        ours = (f"{ms[side]:.1f} (**{ms['eager'] / ms[side]:.1f}x**)" for side in ("relax", "graph"))
        return [row["model"], layout, f"{ms['eager']:.1f}", *ours, f"{row['compile_s']['relax']:.0f}"]

    titles = ["Model", "Channels in Relax", "Eager PyTorch, ms", "Relax, ms", "As a CUDA graph, ms", "Compiling, s"]
    return table(titles, map(cells, rows))


def stored_lines(name: str) -> list[dict[str, Any]]:
    return [*map(json.loads, (ROOT / "benchmarks" / name).read_text().splitlines())]


def stored(name: str) -> list[Measurement]:
    return list(csv.DictReader((ROOT / "benchmarks" / name).read_text().splitlines()))


def stored_families() -> dict[object, list[Measurement]]:
    measured = grouped((row for name in RUNS for row in stored(name)), lambda row: row["family"])
    return {family: measured[family] for family in FAMILIES if family in measured}


def pages(families: dict[object, list[Measurement]]) -> dict[Path, str]:
    """The text of each page that has figures, with those between its markers written anew."""
    parts = {
        **step_tables(stored_lines("h100_steps.jsonl")),
        "relax": relax_table(stored_lines("h100_relax.jsonl")),
        "summary": summary(families),
        "conditions": other_conditions(),
        "layers": "\n\n".join(f"### {FAMILIES[family]}\n\n{details(rows)}" for family, rows in families.items()),
    }
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return {
        page: marked.sub(lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}", page.read_text())
        for page in (ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/training-in-relax.md")
    }


def main() -> None:
    families = stored_families()
    draw(families, ROOT / "docs/families.svg")
    for page, text in pages(families).items():
        page.write_text(text)


if __name__ == "__main__":
    main()
