"""Arguments, and errors as one line."""

import argparse
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from .._version import VERSION
from ..autotvm.dispatch import apply_history_best
from ..runtime.target import is_cuda, resolve_target
from ..runtime.workload import CHANNELS_LAST, FLOAT_DTYPES, LAYOUTS
from . import inspect, tune
from .kinds import KINDS
from .workload_file import BUILT_IN, Selection, read_rows

_PASSES = list(dict.fromkeys(name for kind in KINDS.values() for name in kind.passes))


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


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is no regular expression: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="topi-ext", description="Tunes, builds, checks and times topi_ext's kernels.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[..., int], summary: str, log: str = "a log to consult first"
    ) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary)
        made.set_defaults(run=run)
        made.add_argument(
            "workloads", nargs="?", type=Path, help="a JSON list of layers (default: a few built-in ones)"
        )
        made.add_argument("--target", help="cuda, llvm or an architecture such as sm_90 (default: the GPU, if any)")
        made.add_argument("--only", type=_pattern, default="", help="a regular expression on 'family name'")
        made.add_argument("--log", type=Path, help=log)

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
        default=24,
        help="for each workload, counting those in the log (default: 24)",
    )
    command("compile", inspect.compile_all, "fill the build cache, on all cores")
    command("check", inspect.check, "compare the chosen kernels with the NumPy references")
    bench = command("bench", _bench, "time the chosen kernels beside PyTorch and the device's floor")
    bench.add_argument("--out", type=Path, help="also write the rows to this CSV file")
    explain = command("explain", inspect.explain, "say which kernel is chosen, and why")
    explain.add_argument("--schedule", action="store_true", help="print the scheduled function")
    explain.add_argument("--source", action="store_true", help="print the CUDA source")
    return parser


def _run(args: argparse.Namespace) -> int:
    target = resolve_target(args.target)
    dtypes, layouts = ["float16", "float32"], list(LAYOUTS)
    if args.workloads is None:
        dtypes, layouts = ["float16" if is_cuda(target) else "float32"], [CHANNELS_LAST]
    chosen = (list(dict.fromkeys(values)) for values in (args.dtypes or dtypes, args.layouts or layouts))
    rows = read_rows(
        args.workloads or BUILT_IN,
        Selection(args.only, next(chosen), next(chosen), args.passes, is_cuda(target)),
    )
    with apply_history_best(args.log) if args.log and args.command != "tune" else contextlib.nullcontext():
        return args.run(rows, target, args)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"topi-ext: warning: {message}", file=sys.stderr)
            return _run(args)
    except KeyboardInterrupt:
        print("topi-ext: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return 141
    except OSError as error:
        print(
            f"topi-ext: {error.filename}: {error.strerror}" if error.filename else f"topi-ext: {error}",
            file=sys.stderr,
        )
    except (ValueError, RuntimeError) as error:
        print(f"topi-ext: {error}", file=sys.stderr)
    return 1
