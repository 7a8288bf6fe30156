"""The tracker and worker commands."""

import argparse
import contextlib
import ipaddress
import secrets
import signal
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path

from ..autotvm import server, trial
from ..autotvm.remote import tracker_keys
from ..autotvm.workers import Worker, last_line
from ..runtime.target import device_model, local_indices, resolve_target


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {str(error.strerror).split(' (while')[0]}") from None
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warnings.warn(f"TVM's RPC has no authentication: whoever reaches {host} can run any code here", stacklevel=1)
    return listener


def tracker(args: argparse.Namespace) -> int:
    try:
        from tvm.rpc.tracker import TrackerServerHandler
    except ImportError:
        raise RuntimeError("tracker needs tornado: install the `rpc` extra") from None
    with _listen(args.host, args.port) as listener:
        print(f"The tracker is at {args.host}:{listener.getsockname()[1]}", flush=True)
        TrackerServerHandler(listener, secrets.token_hex()).run()
    return 0


def worker(args: argparse.Namespace) -> int:
    """Keeps one server running for each device."""
    target = resolve_target(args.target)
    servers = {index: Worker(trial.use_gpu, index) for index in local_indices(target)}
    _listen(args.host, 0).close()
    tracker_keys(args.tracker)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory(prefix="topi_ext_") as folder, contextlib.ExitStack() as stack:
        for process in servers.values():
            stack.callback(process.kill)
        verb = "Serving"
        while True:
            for index, process in servers.items():
                if not process.is_alive():
                    process.kill()
                    try:
                        route = (args.host, args.tracker, args.key, Path(folder))
                        process.send(server.start, (target.kind.name, index, *route))
                        port = process.recv()
                    except ChildProcessError:
                        continue  # Killed as it started.
                    except Exception as error:
                        raise RuntimeError(f"cannot serve device {index}: {last_line(error)}") from None
                    print(f"{verb} {device_model(target)} #{index} as {args.key!r} on {args.host}:{port}", flush=True)
            verb = "Restarted"
            time.sleep(0.2)
