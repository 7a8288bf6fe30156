import os
import resource
import types

import pytest

from topi_ext import strategy
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.runtime import cache
from topi_ext.runtime.cache import Library
from topi_ext.runtime.faults import CacheError, MachineError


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


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "cache"))
    task = strategy.create_task(ResizeWorkload.create([1, 1, 4], 8, "linear", dtype="float32"), "llvm")
    return lambda: task.library(task.defaults()[0])


def test_the_cache_is_private_whatever_the_umask_and_is_refused_once_others_can_write(build):
    umask = os.umask(0)
    try:
        path = build().path
    finally:
        os.umask(umask)
    assert (path.parent.stat().st_mode & 0o777, path.stat().st_mode & 0o022) == (0o700, 0)
    for mode in (0o777, 0o1777, 0o703):
        path.parent.chmod(mode)
        with pytest.raises(CacheError, match="writable by others: every user"):
            build()
    path.parent.chmod(0o775)
    path.chmod(0o666)
    assert build().path.stat().st_mode & 0o022 == 0  # It was built again.


@pytest.mark.parametrize(("identity", "writers"), [("getegid", "group"), ("geteuid", "its owner")])
def test_a_cache_of_another_user_or_group_is_refused(identity, writers, build, tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    folder.chmod(0o770)
    if identity == "geteuid" and os.geteuid() == 0:
        os.chown(folder, 54321, -1)  # Root's folders are trusted.
    monkeypatch.setattr(os, identity, lambda: 12345)
    with pytest.raises(CacheError, match=writers):
        build()


def test_a_cache_that_cannot_be_created_or_loaded_from_names_the_cause(build, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(CacheError, match=r"cannot write to the build cache .*: File exists"):
        build()
    with pytest.raises(CacheError, match=r"cannot load a kernel from .*: file too short"):
        Library((tmp_path / "cache").rename(tmp_path / "short.so"), ()).load()
    monkeypatch.setattr(os, "statvfs", lambda _: types.SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(CacheError, match="noexec"):
        build()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("PATH", "/nowhere", r"needs g\+\+"), ("CXX", "/nowhere/g++", "No such file"), ("CXX", "false", "cannot link")],
)
def test_a_missing_or_broken_linker_is_the_machines_fault(variable, value, cause, build, tmp_path, monkeypatch):
    for name in ("CXX", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(MachineError, match=cause):
        build()
    assert not list(tmp_path.glob("cache/*.so"))


def test_a_temporary_folder_with_no_room_does_not_end_the_process(build):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(MachineError, match="cannot write to the temporary folder"):
            build()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert callable(build().load())


def test_the_cache_keeps_its_latest_entries_within_its_limit_and_is_seldom_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path))
    monkeypatch.setenv("TOPI_EXT_CACHE_MB", "1")
    monkeypatch.setattr(cache, "_BUILDERS", 1)
    listings, evict, paths = [], cache._evict, []
    monkeypatch.setattr(cache, "_evict", lambda *args: listings.append(args) or evict(*args))

    def write(path):
        path.write_bytes(bytes(20_000))
        return Library(path, ())

    for number in range(150):
        paths.append(cache.cached_file(number, write).path)
        for file in tmp_path.glob(f"{paths[-1].stem}.*"):
            os.utime(file, (number, number))
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1.01 * 2**20
    assert [path.exists() for path in (*paths[:90], *paths[-40:])] == [False] * 90 + [True] * 40
    assert len(listings) < 25
