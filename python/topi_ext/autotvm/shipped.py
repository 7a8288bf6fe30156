"""The logs and models that ship with the package: a folder for each GPU, and devices.json with their figures."""

import functools
import json
import math
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

from tvm.target import Target

from ..runtime.gpu import local_card
from ..runtime.target import capability, device_model, is_cuda
from .pretrained import PretrainedModel

MODEL_FILE = "model.npz"
_PACKAGE = Path(__file__).parents[1]


def _root() -> Path:
    in_wheel = _PACKAGE / "tuning_logs"
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parents[1] / "tuning_logs"


def shipped_folder(device: str) -> Path:
    return _root() / re.sub(r"[^a-z0-9]+", "-", device.lower())


@functools.cache
def _figures() -> dict[str, dict[str, Any]]:
    listed = json.loads((_root() / "devices.json").read_bytes())
    return {device: figures for device, figures in listed.items() if shipped_folder(device).is_dir()}


def shipped_devices() -> dict[str, int]:
    """The compute capability of each GPU that has a folder."""
    return {device: figures["capability"] for device, figures in _figures().items()}


def nearest_devices(target: Target) -> list[str]:
    """The GPUs with shipped logs: the nearest architecture first, and within one by multiprocessors and bandwidth.

    The figures of a GPU that is neither shipped nor in this machine are unknown, so it takes them as they are listed.
    """
    if not is_cuda(target):
        return []
    name, ours = device_model(target), capability(target)
    sizes = {device: (one["multiprocessors"], one["gigabytes_per_second"] * 1e9) for device, one in _figures().items()}
    size = sizes.get(name) or (local_card(target) or ())[:2]

    def unlikeness(other: str) -> tuple[float, ...]:
        theirs = _figures()[other]["capability"]
        gap = sum(abs(math.log(mine / its)) for mine, its in zip(size, sizes[other]) if mine)
        return abs(ours // 10 - theirs // 10), abs(ours - theirs), gap, other != name

    return sorted(sizes, key=unlikeness)


def shipped_model(target: Target) -> tuple[PretrainedModel, str] | None:
    """That of the nearest GPU that has one, and the GPU."""
    for device in nearest_devices(target):
        if model := _load(shipped_folder(device) / MODEL_FILE):
            return model, device
    return None


@functools.cache
def _load(path: Path) -> PretrainedModel | None:
    try:
        return PretrainedModel.load(path) if path.exists() else None
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        warnings.warn(f"{path}: skipped a damaged model ({error})", stacklevel=1)
        return None
