"""Runs trials on the devices of `topi-ext worker`, which TVM's RPC tracker hands out."""

import collections
import contextlib
import io
import pickle
import socket
import time
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
from tvm import rpc
from tvm.target import Target

from ..runtime.cache import Library
from ..runtime.faults import MachineError, as_machine_error
from ..runtime.target import capability, device_model, is_cuda
from . import server, trial
from .measure import DeviceLostError, LocalRunner
from .record import MeasureErrorNo, MeasureResult
from .workers import last_line

_FILES_KEPT = 256
_SLACK_SECONDS = 20  # The worker ends a call that overruns. This much later, it is the network that hangs.


class _Connection:
    """A session with one worker. Each library crosses once, and the worker makes the tensors itself."""

    current: "_Connection"  # In the runner's own process, which can be killed when a socket hangs.

    def __init__(self, tracker: tuple[str, int], key: str, priority: int) -> None:
        with contextlib.closing(rpc.connect_tracker(*tracker)) as connection:
            self._session = connection.request(key, priority)
        try:
            self._call = self._session.get_function(server.CALL)
        except AttributeError:
            raise ValueError(f"the server of key {key!r} is not a `topi-ext worker`") from None
        self._uploaded: collections.OrderedDict[str, None] = collections.OrderedDict()

    def _upload(self, library: Library) -> tuple[Any, ...]:
        name = library.path.name
        if name not in self._uploaded:
            self._session.upload(str(library.path))
            self._uploaded[name] = None
        self._uploaded.move_to_end(name)
        if len(self._uploaded) > _FILES_KEPT:
            self._session.remove(self._uploaded.popitem(last=False)[0])
        return server.uploaded, (name, library.path.stat().st_size, library.scratch)

    def call(self, timeout: float, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        class Uploader(cloudpickle.Pickler):
            dispatch_table = cloudpickle.Pickler.dispatch_table.new_child({Library: self._upload})

        try:
            Uploader(sent := io.BytesIO()).dump((function, args))
            failure, result = pickle.loads(bytes(self._call(sent.getvalue(), float(timeout))))
        except RuntimeError as error:
            raise as_machine_error(error) or ConnectionError("the worker died or lost its connection") from error
        if failure:
            raise failure
        return result


def _connect(tracker: tuple[str, int], key: str, priority: int) -> None:
    _Connection.current = _Connection(tracker, key, priority)


def _relay(timeout: float, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return _Connection.current.call(timeout, function, args)


def tracker_keys(tracker: tuple[str, int]) -> collections.Counter[str]:
    """How many workers a tracker has under each key."""
    try:
        # TVM would try again for a minute, and then wait for ever on another kind of server.
        with socket.create_connection(tracker, timeout=10) as connection:
            magic = rpc.base.RPC_TRACKER_MAGIC.to_bytes(4, "little")
            connection.sendall(magic)
            if rpc.base.recvall(connection, 4) != magic:
                raise ConnectionError("another kind of server answers")
            rpc.base.sendjson(connection, [rpc.base.TrackerCode.SUMMARY])
            servers = rpc.base.recvjson(connection)[1]["server_info"]
    except OSError as error:
        raise ValueError(f"no tracker at {tracker[0]}:{tracker[1]}: {error.strerror or error}") from None
    return collections.Counter(one["key"].removeprefix("server:") for one in servers)


class RPCRunner(LocalRunner):
    """Runs trials on a worker that the tracker at `host`:`port` knows by `key`, and holds it until `close`.

    When its worker dies it takes the next free one, and waits up to `patience` seconds for that.
    """

    def __init__(
        self,
        key: str,
        host: str,
        port: int,
        priority: int = 1,
        timeout: float = 60,
        number: int = 1,
        repeat: int = 7,
        min_repeat_ms: int = 0,
        patience: float = 90,
        *,
        enable_cpu_cache_flush: bool = False,
    ) -> None:
        super().__init__(timeout, number, repeat, min_repeat_ms, enable_cpu_cache_flush=enable_cpu_cache_flush)
        self.key, self.tracker, self.priority, self.patience = key, (host, port), priority, patience
        self._device: server.Device | None = None

    def workers(self) -> int:
        """How many the tracker has for this key. With none it raises ValueError, as a request would never end."""
        known = tracker_keys(self.tracker)
        if not known[self.key]:
            raise ValueError(f"key {self.key!r} has no worker at the tracker; its keys are {sorted(known)}")
        return known[self.key]

    def device(self) -> server.Device:
        """The worker's device."""
        if self._device:
            return self._device
        self.workers()
        with self._busy:
            return self._device or self._connect()

    def check_target(self, target: Target) -> None:
        theirs = Target(self.device().target)
        named = str(target.attrs.get("model", "unknown")) != "unknown"
        fits = target.kind.name == theirs.kind.name and (
            not is_cuda(target) or capability(target) == capability(theirs)
        )
        if not fits or (named and device_model(target) != device_model(theirs)):
            raise ValueError(f"the target is {device_model(target)}, but key {self.key!r} has {device_model(theirs)}")

    def memory(self, target: Target) -> int:
        return self.device().memory

    def _connect(self) -> server.Device:
        try:
            super()._call(self.patience, _connect, self.tracker, self.key, self.priority)
            found = super()._call(self.patience, _relay, self.patience, server.device, ())
        except (OSError, RuntimeError, ValueError) as error:
            self._worker.kill()
            reason = f"none came free in {self.patience:g} s" if isinstance(error, TimeoutError) else last_line(error)
            raise DeviceLostError(f"no worker of key {self.key!r}: {reason}") from error
        self._device = self._device or found
        if found.target != self._device.target:
            self._worker.kill()
            raise DeviceLostError(f"key {self.key!r} has devices of several models: give each model its own key")
        return found

    def _call(self, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        if not self._worker.is_alive():
            self._connect()
        start = time.monotonic()
        try:
            return super()._call(timeout + _SLACK_SECONDS, _relay, timeout, function, args)
        except ConnectionError:
            self._worker.kill()
            if time.monotonic() - start >= timeout:
                raise TimeoutError from None
            raise

    def start(self, target: Target) -> None:
        self.check_target(target)

    def run(self, problem: trial.Problem, library: Library) -> MeasureResult:
        """A worker may die of something other than the trial, so a trial fails only if it takes down two."""
        try:
            if (result := super().run(problem, library)).error_no != MeasureErrorNo.RUNTIME_ERROR:
                return result
        except MachineError:
            raise
        except RuntimeError:
            pass  # It died while the tensors were being made.
        return super().run(problem, library)
