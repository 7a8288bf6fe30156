"""Loads CUDA's runtime before TVM does: TVM looks only on the system's path, and pip installs it elsewhere."""

import contextlib

from cuda import pathfinder

with contextlib.suppress(pathfinder.DynamicLibNotFoundError):
    pathfinder.load_nvidia_dynamic_lib("cudart")
