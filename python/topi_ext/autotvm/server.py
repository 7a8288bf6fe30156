"""A worker's side of remote trials: TVM's RPC server, with one function that runs what a `LocalRunner` would."""

import faulthandler
import logging
import os
import pickle
import shutil
import socket
import threading
from pathlib import Path
from typing import Any, NamedTuple

import tvm_ffi
from tvm.rpc import server
from tvm.support import utils
from tvm.target import Target

from ..runtime.cache import Library
from ..runtime.faults import MachineError, as_machine_error
from ..runtime.target import local_memory, local_target
from ..runtime.workload import TensorSpec
from . import trial
from .measure import RUNS_PER_PROCESS
from .workers import last_line

CALL = "topi_ext.call"


class Device(NamedTuple):
    target: str
    memory: int


class _Server:
    current: "_Server"

    def __init__(self, target: Target, index: int, folder: Path) -> None:
        self.target, self.device = target, Device(str(target), local_memory(target, index))
        self.uploads = folder / f"uploads-{index}"
        self._spoiled, self._calls = False, 0

    def call(self, pickled: bytes, timeout: float) -> bytes:
        """Returns (error, result). Nothing can interrupt a kernel, so overrunning ends the process."""
        self._calls += 1
        with Path(os.devnull).open("w") as nowhere:
            faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
            try:
                function, args = pickle.loads(bytes(pickled))
                return pickle.dumps((None, function(*args)))
            except Exception as error:
                self._spoiled = True  # A fault leaves the CUDA context unusable.
                fault = as_machine_error(error)
                named = MachineError(f"on the worker {socket.gethostname()}: {fault}") if fault else None
                return pickle.dumps((named or RuntimeError(last_line(error)), None))
            finally:
                faulthandler.cancel_dump_traceback_later()

    def serve_session(self, connection: socket.socket, *_: Any) -> None:
        """In this process. TVM's own forks, and CUDA does not work after a fork."""
        shutil.rmtree(self.uploads, ignore_errors=True)  # What a crashed server left.
        folder = utils.tempdir(str(self.uploads))
        with connection:
            server._serve_loop(connection, None, folder)
        folder.remove()
        if self._spoiled or self._calls > RUNS_PER_PROCESS:
            os._exit(1)
        trial.free_benches()


def device() -> Device:
    return _Server.current.device


def uploaded(name: str, size: int, scratch: tuple[TensorSpec, ...]) -> Library:
    path = _Server.current.uploads / name
    if not path.exists() or path.stat().st_size != size:  # TVM's upload does not report a failed write.
        raise MachineError(f"cannot store a library in {path.parent}: is the disk full?")
    return Library(path, scratch)


def start(kind: str, index: int, host: str, tracker: tuple[str, int], key: str, folder: Path) -> int:
    """Serves a device from a thread, and returns its port. Any failure ends the process, for its parent to restart."""
    _Server.current = _Server(local_target(kind, index), index, folder)
    tvm_ffi.register_global_func(CALL, _Server.current.call)
    server._serving = _Server.current.serve_session
    server.logger.setLevel(logging.ERROR)
    listener = socket.create_server((host, 0))
    address, port = listener.getsockname()

    def listen() -> None:
        try:
            server._listen_loop(listener, port, key, tracker, None, None if address == "0.0.0.0" else address)
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return port
