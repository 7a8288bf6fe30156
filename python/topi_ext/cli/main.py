"""Arguments, and errors as one line."""

import argparse
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from tvm.target import Target

from .._version import VERSION
from ..autotvm.dispatch import apply_history_best
from ..ops.catalog import LAYERS
from ..relax.files import is_model_file
from ..relax.input_shapes import SOLE_INPUT
from ..runtime.target import is_cuda, local_memory, require_memory, resolve_target
from ..runtime.workload import CHANNELS_LAST, FLOAT_DTYPES, LAYOUTS
from . import doctor, inspect, logs, servers, tune
from .model_file import as_pytorch_calls, read_model
from .output import printable
from .workload_file import BUILT_IN, Selection, distinct_workloads, read_rows

_PASSES = list(dict.fromkeys(name for layer in LAYERS.values() for name in layer.passes))
_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _bench(*args: object) -> int:
    try:
        from .bench import run
    except ModuleNotFoundError as error:
        raise RuntimeError(f"bench needs {error.name}: install the `torch` extra") from None
    return run(*args)  # type: ignore[arg-type]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1, got {text!r}")
    return int(text)


def _duration(text: str) -> float:
    part = rf"(\d+(?:\.\d+)?) *({'|'.join(sorted(_UNITS, reverse=True))})"
    parts = re.findall(part, text.lower()) if re.fullmatch(rf" *(?>{part} *)+", text.lower()) else []
    if not (seconds := sum(float(number) * _UNITS[unit] for number, unit in parts)):
        raise argparse.ArgumentTypeError(f"must be a time such as 90s, 2m or 1h30m, got {text!r}")
    return seconds


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, lengths = text.rpartition("=")
    if not re.fullmatch(r"[1-9]\d{0,9}( *[x,] *[1-9]\d{0,9})*", lengths := lengths.strip(" []()").lower()):
        raise argparse.ArgumentTypeError(f"must be like 8x3x224x224 or image=8x3x224x224, got {text!r}")
    return name.strip() or SOLE_INPUT, tuple(map(int, re.findall(r"\d+", lengths)))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"a port must be a number up to 65535, got {text!r}")
    return int(text)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not host:
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, got {text!r}")
    return host, _port(port)


def _key(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"must be letters, digits, '.', '_' or '-', got {text!r}")
    return text


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is no regular expression: {error}") from None


def _add_logs(commands: Any) -> None:
    summary = "read, combine, verify and plot tuning logs"
    actions = commands.add_parser("logs", help=summary, description=summary).add_subparsers(required=True)
    made = {}
    for run, summary in (
        (logs.show, "list each workload's trials and best config"),
        (logs.best, "pick the best record of each workload"),
        (logs.merge, "add the records of some logs to another"),
        (logs.verify, "list damaged, stale and illegal records"),
        (logs.plot, "draw the best time against trials, and the speed-up by layer"),
    ):
        action = made[run.__name__] = actions.add_parser(run.__name__, help=summary, description=summary)
        action.set_defaults(start=run)
        needed = run is logs.merge
        action.add_argument("logs", nargs="+" if needed else "*", type=Path, help="" if needed else "default: your own")
        if run is not logs.verify:
            action.add_argument("--only", type=_pattern, default="", help="a regular expression on show's first column")
        if run in (logs.verify, logs.plot):
            action.add_argument("--target", help="the architecture, such as sm_89, of a GPU that is not known here")
    made["best"].add_argument("--out", type=Path, help="a log to add them to (default: print them)")
    made["merge"].add_argument("--out", type=Path, help="default: your own log")
    made["plot"].add_argument("--out", type=Path, default="tuning.png", help="a PNG, SVG or PDF (default: tuning.png)")


def _add_servers(commands: Any) -> None:
    def server(run: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        made = commands.add_parser(run.__name__, help=summary, description=summary)
        made.set_defaults(start=run)
        made.add_argument(
            "--host", default="127.0.0.1", help="where to listen (default: loopback). Whoever reaches it can run code"
        )
        return made

    tracker = server(servers.tracker, "match tuners with workers")
    tracker.add_argument("--port", type=_port, default=9190, help="0 takes a free one (default: 9190)")
    worker = server(servers.worker, "run trials on this machine's GPUs for a tracker's tuners")
    worker.add_argument("--tracker", type=_address, required=True, metavar="HOST:PORT")
    worker.add_argument("--key", type=_key, required=True, help="the name that tuners ask for, one for each GPU model")
    worker.add_argument("--target", type=str.lower, choices=("cuda", "llvm"), help="default: the GPUs, if any")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="topi-ext", description="Tunes, builds, checks and times topi_ext's kernels.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[..., int], summary: str, log: str = "a log to consult first"
    ) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary)
        made.set_defaults(start=_run, run=run, tracker=None, key=None, runners=())
        made.add_argument(
            "workloads",
            nargs="?",
            type=Path,
            help="a JSON list of layers, or an .onnx or .pt2 model (default: built-in layers)",
        )
        made.add_argument("--target", help="cuda, llvm or an architecture such as sm_90 (default: the GPU, if any)")
        made.add_argument("--only", type=_pattern, default="", help="a regular expression on 'family name'")
        made.add_argument("--log", type=Path, help=log)
        made.add_argument(
            "--shape",
            type=_shape,
            action="append",
            default=[],
            metavar="[INPUT=]8x3x224x224",
            help="the shape of a model's input that has symbolic lengths; repeat it for several",
        )

        def several(flag: str, choices: Collection[str], default: str) -> None:
            made.add_argument(flag, nargs="+", type=str.lower, choices=choices, help=f"default: {default}")

        several("--dtypes", FLOAT_DTYPES, "float16 and float32; for the built-in layers, one that suits the target")
        several("--layouts", LAYOUTS, "both; for the built-in layers, channels_last")
        several("--passes", _PASSES, "those that a layer lists, or all of its operator's")
        return made

    tuning = command(
        "tune", tune.run, "search for each layer's fastest kernel", "where trials go (default: your own log)"
    )
    tuning.add_argument(
        "--trials",
        type=_positive,
        help=f"for each workload, counting those in the log (default: {tune.DEFAULT_TRIALS}, or all that fit --budget)",
    )
    tuning.add_argument("--budget", type=_duration, help="a time such as 2m, spent where the most can be saved")
    tuning.add_argument("--tuner", type=str.lower, choices=("xgboost", "random"), default="xgboost")
    tuning.add_argument("--tracker", type=_address, metavar="HOST:PORT", help="run the trials on this one's workers")
    tuning.add_argument("--key", type=_key, help="which of the tracker's workers")
    command("compile", inspect.compile_all, "fill the build cache, on all cores")
    command("check", inspect.check, "compare the chosen kernels with the NumPy references")
    bench = command("bench", _bench, "time the chosen kernels beside PyTorch and the device's floor")
    bench.add_argument("--out", type=Path, help="also write the rows to this CSV file")
    bench.add_argument("--compile", action="store_true", help="PyTorch's time is the better of eager and torch.compile")
    explain = command("explain", inspect.explain, "say which kernel is chosen, and why")
    explain.add_argument("--schedule", action="store_true", help="print the scheduled function")
    explain.add_argument("--source", action="store_true", help="print the CUDA source")
    explain.add_argument("--workspace-limit", type=_positive, metavar="BYTES", help="choose as under this limit")
    summary = "say what is installed, and what to do about anything missing"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(start=doctor.run)
    _add_logs(commands)
    _add_servers(commands)
    return parser


def _run(args: argparse.Namespace) -> int:
    if bool(args.tracker) != bool(args.key):
        raise ValueError("--tracker and --key go together")
    if not args.tracker:
        return _run_on(resolve_target(args.target), args)
    args.runners = tune.tracker_runners(args.tracker, args.key)
    try:
        target = Target(args.runners[0].device().target)
        if args.target and args.target.lower() != target.kind.name:
            args.runners[0].check_target(resolve_target(args.target))
        return _run_on(target, args)
    finally:
        args.runners[0].close()


def _run_on(target: Target, args: argparse.Namespace) -> int:
    dtypes, layouts = ["float16", "float32"], list(LAYOUTS)
    if args.workloads is None:
        dtypes, layouts = ["float16" if is_cuda(target) else "float32"], [CHANNELS_LAST]
    chosen = (list(dict.fromkeys(values)) for values in (args.dtypes or dtypes, args.layouts or layouts))
    path = args.workloads or BUILT_IN
    is_model = is_model_file(path)
    if args.shape and not is_model:
        raise ValueError(f"{path}: a list of layers has its own shapes, so leave out --shape")
    if len(shapes := dict(args.shape)) < len(set(args.shape)):
        raise ValueError("--shape gives one input two shapes")
    variants = [flag for flag in ("dtype", "layout") if getattr(args, f"{flag}s")]
    if is_model and variants:
        raise ValueError(f"{path}: a model runs in its own dtypes and layouts, so leave out --{variants[0]}s")
    selection = Selection(args.only, next(chosen), next(chosen), args.passes, is_cuda(target))
    rows = read_model(path, selection, shapes) if is_model else read_rows(path, selection)
    if is_model and args.command == "bench":
        rows = as_pytorch_calls(rows)
    for flag in variants:
        if all(flag in row.layer for row in rows):
            warnings.warn(f"--{flag}s changes nothing, since every layer has a {flag} of its own", stacklevel=1)
    if args.command == "bench" and args.out:
        logs.refuse_to_overwrite(args.out, [path, args.log or path])
    if args.command in ("check", "bench"):
        for workload, label in distinct_workloads(rows).items():
            require_memory(label, workload.nbytes, local_memory(target))
    inspect.require_indexable(rows, target)
    with apply_history_best(args.log) if args.log and args.command != "tune" else contextlib.nullcontext():
        return args.run(rows, target, args)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"topi-ext: warning: {message}", file=sys.stderr)
            return args.start(args)
    except KeyboardInterrupt as advice:
        print("topi-ext: interrupted", *advice.args, sep="; ", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return 141
    except OSError as error:
        print(
            f"topi-ext: {error.filename}: {error.strerror}" if error.filename else f"topi-ext: {error}",
            file=sys.stderr,
        )
    except MemoryError:
        print("topi-ext: the machine is out of memory", file=sys.stderr)
    except (ValueError, RuntimeError) as error:
        print(f"topi-ext: {printable(str(error))}", file=sys.stderr)
    return 1
