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
UNSEEN_RUN = "h100_fresh.csv"
OTHER_RUNS = {
    "h100_deform_deterministic.csv": "Deterministic, where the peer is not",
    "h100_deform_no_tf32.csv": "float32, and neither side may use TF32",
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


def mean_cells(rows: list[Measurement]) -> list[str]:
    """The speed-up, and the time over the floor."""
    if not rows:
        return ["", ""]
    gains, over_floor = ratios(rows, "peer", "ours"), statistics.geometric_mean(ratios(rows, "ours", "floor"))
    return [f"**{statistics.geometric_mean(gains):.1f}x** (worst {min(gains):.2f}x)", f"{over_floor:.1f}"]


def means(rows: list[Measurement]) -> list[str]:
    """The cells under `MEANS`."""
    return [*mean_cells(halves(rows)["backward"]), *mean_cells(halves(rows)["forward"])]


def unseen_beside_tuned(families: dict[object, list[Measurement]]) -> str:
    """Over all passes, in the dtypes of the unseen rows."""
    lines = []
    for family, unseen in grouped(stored(UNSEEN_RUN), lambda row: row["family"]).items():
        dtypes = {row["dtype"] for row in unseen}
        tuned = [row for row in families[family] if row["dtype"] in dtypes]
        lines.append([FAMILIES[family], str(len(unseen)), *mean_cells(unseen), *mean_cells(tuned)])
    return table(["Family", "Unseen rows", "Unseen speed-up", "Time / floor", "Tuned speed-up", "Time / floor"], lines)


def other_conditions() -> str:
    lines = (
        [FAMILIES[family], condition, *means(rows)]
        for name, condition in OTHER_RUNS.items()
        for family, rows in grouped(stored(name), lambda row: row["family"]).items()
    )
    return table(["Family", "Condition", *MEANS], lines)


def summary(families: dict[object, list[Measurement]]) -> str:
    lines = ([FAMILIES[family], *means(rows)] for family, rows in families.items())
    dense = [short(recorded(row)[0]) for family in DENSE for row in families[family]]
    return (
        table(["Family", *MEANS], lines)
        + f"\n\nAll these layers are tuned. In {dense.count('cuDNN')} of the {len(dense)} dense rows, "
        "the logs choose cuDNN's kernel, which beat ours."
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


def short(trial: record.Record) -> str:
    name = trial.input.config.implementation
    return "cuDNN" if "cudnn" in name else re.sub(r"conv_|_weight|\.cuda", "", name)


@functools.cache
def records_by_label() -> dict[str, list[record.Record]]:
    shipped = (one for log in shipped_folder(DEVICE).glob("conv*.jsonl") for one in record.load_from_file(log))
    by_key = {key: trials for (_, key), trials in record.by_workload(shipped).items()}
    selection = Selection(
        re.compile("|".join(BESIDE_CUDNN)), *(sorted(set(axis)) for axis in zip(*VARIANTS)), None, True
    )
    return {
        row.label: by_key[row.workloads[0].plain.key]
        for row in read_rows(ROOT / "benchmarks/workloads.json", selection)
    }


def recorded(row: Measurement) -> list[record.Record]:
    """A row's shipped records, fastest first."""
    label = " ".join(row[column] for column in ("name", "pass", "dtype", "layout"))
    return sorted(records_by_label()[label], key=lambda trial: trial.result.seconds)


def cell(row: Measurement) -> str:
    text = f"{float(row['ours_us']):.0f} / {float(row['peer_us']):.0f}"
    if row["family"] not in BESIDE_CUDNN:
        return text
    own = next(trial for trial in recorded(row) if short(trial) != "cuDNN")
    if own == recorded(row)[0]:
        return f"{text} {short(own)}"
    return f"{text} cuDNN ({short(own)} {own.result.seconds * 1e6:.0f})"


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

    def of_stage(
        stage: str, titles: list[str], cells: Callable[[dict[str, Any]], list[str]], compiled: bool = False
    ) -> str:
        chosen = (row for row in rows if row["stage"] == stage and row["compile"] == compiled)
        lines = ([row["model"], "first" if row["channels_first"] else "last", *cells(row)] for row in chosen)
        return table(["Model", "Channels", *titles], lines)

    def pair(sides: dict[str, float]) -> str:
        return f"{sides['ours']} / {sides['stock']}"

    def by_kind(row: dict[str, Any]) -> list[str]:
        return [pair({side: row[side][kind] for side in ("ours", "stock")}) for kind in ("busy", "conv", "norm")]

    def time_and_memory(row: dict[str, Any]) -> list[str]:
        return [pair(row["ms"]), pair(row["peak_mib"])]

    timed = [row for row in rows if row["stage"] == "time" and not row["compile"]]
    layouts = [
        {row["model"]: row["speed_up"] for row in timed if row["channels_first"] == one} for one in (True, False)
    ]
    gains = [[model, *(f"{layout[model]:.2f}x" for layout in layouts)] for model in layouts[0]]
    gains.append(["Geometric mean", *(f"**{statistics.geometric_mean(one.values()):.2f}x**" for one in layouts)])
    return {
        "models": table(["Model", "Channels first", "Channels last"], gains),
        "steps": of_stage("time", ["Milliseconds", "Peak MiB"], time_and_memory),
        "compiled": of_stage("time", ["Milliseconds", "Peak MiB"], time_and_memory, compiled=True),
        "kinds": of_stage("profile", ["All kernels", "Convolution", "Normalisation"], by_kind),
    }


def relax_tables(rows: list[dict[str, Any]]) -> dict[str, str]:
    """From what `measure_relax.py --compile` stored."""
    sides = {"eager": "Eager PyTorch", "torch.compile": "`torch.compile`", "relax": "Relax", "graph": "As a CUDA graph"}

    def name(row: dict[str, Any]) -> str:
        return row["model"] + ", inference" * row["inference"]

    def times(row: dict[str, Any]) -> list[str]:
        eager, *others = (row["ms"][side] for side in sides)
        return [name(row), f"{eager:.1f}", *(f"{ms:.1f} ({eager / ms:.1f}x)" for ms in others)]

    def costs(row: dict[str, Any]) -> list[str]:
        kind = "output" if row["inference"] else "gradients"
        seconds = (f"{row['compile_s'][side]:.0f}" for side in ("torch.compile", "relax"))
        return [name(row), *seconds, *(f"{row['error'][side][kind]:.3g}" for side in ("eager", "relax"))]

    steps = [row["ms"] for row in rows if not row["inference"]]
    means = (statistics.geometric_mean(ms["eager"] / ms[side] for ms in steps) for side in list(sides)[1:])
    last = ["Geometric mean of the steps", "", *(f"**{mean:.1f}x**" for mean in means)]
    titles = ["Model", "`torch.compile`, s", "Compiling in Relax, s", "Eager PyTorch's error", "Relax's error"]
    return {
        "relax": table(["Model", *sides.values()], [*map(times, rows), last]),
        "relax_costs": table(titles, map(costs, rows)),
    }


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
        **relax_tables(stored_lines("h100_relax.jsonl")),
        "summary": summary(families),
        "unseen": unseen_beside_tuned(families),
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
