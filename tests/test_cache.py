import pytest

from topi_ext import strategy
from topi_ext.ops.resize import ResizeWorkload


@pytest.mark.parametrize("suffix", [".so", ".json"])
def test_an_entry_is_built_once_and_again_only_if_damaged(suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path))
    task = strategy.create_task(ResizeWorkload.create([1, 1, 4], 8, "linear", dtype="float32"), "llvm")
    builds, program = [], task.program
    monkeypatch.setattr(task, "program", lambda config: builds.append(config) or program(config))
    library = task.library(task.defaults()[0])
    assert task.library(task.defaults()[0]) == library
    assert len(builds) == 1
    damaged = library.path.with_suffix(suffix)
    damaged.write_bytes(damaged.read_bytes()[:20])
    assert callable(task.library(task.defaults()[0]).load())
    assert len(builds) == 2
    assert task.library(task.config_space.get(1)).path != library.path
