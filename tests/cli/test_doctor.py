import re
import sys

import pytest
import torch

from topi_ext.cli import doctor, main
from topi_ext.runtime import cuda_libraries, target


@pytest.fixture
def examine(capsys):
    def run(status=0):
        assert main(["doctor"]) == status
        lines = (line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines())
        return {name: f"{verdict} {text}" for name, verdict, text in lines}

    return run


def test_it_names_what_it_found(examine, tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "new"))
    found = examine()
    assert list(found) == ["driver", "CUDA", "GPU", "compiler", "PyTorch", "cuDNN", "XGBoost", "cache"]
    assert re.fullmatch(r"ok \S+, version \d[\d.]*", found["compiler"])
    assert found["PyTorch"].startswith(f"ok {torch.__version__}, with torchvision 0.")
    assert (found["cache"], list((tmp_path / "new").iterdir())) == (f"ok {tmp_path / 'new'}", [])


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [("torch", "PyTorch", "torch"), ("torchvision", "PyTorch", "torch"), ("xgboost", "XGBoost", "xgboost")],
)
def test_a_missing_package_names_its_extra(module, line, extra, examine, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert re.fullmatch(f"no .*{module}.*: install the `{extra}` extra", examine()[line])


def test_missing_cuda_libraries_name_their_extra(examine, monkeypatch):
    monkeypatch.setattr(cuda_libraries, "include_folder", lambda: None)
    monkeypatch.setitem(sys.modules, "cudnn", None)
    found = examine()
    assert re.fullmatch("no .*headers: install the `cuda` extra", found["CUDA"])
    assert re.fullmatch("no .*needs the `cudnn` extra", found["cuDNN"])


def test_an_old_pytorch_is_named(examine, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    assert examine()["PyTorch"] == "no 2.9.1+cu128 is too old: install 2.11 or later"


@pytest.mark.parametrize(
    ("version", "said"),
    [
        (0, "no none found.*install"),
        (12080, r"no .*too old.*CUDA 12\.8.*580 or later.*"),
        (13010, r"ok for CUDA 13\.1"),
    ],
)
def test_drivers(version, said, examine, monkeypatch):
    monkeypatch.setattr(target, "_driver_version", lambda: version)
    assert re.match(said, examine()["driver"])


@pytest.mark.parametrize(
    ("name", "capability", "logs"),
    [("NVIDIA H200", 90, "its own shipped logs"), ("NVIDIA L4", 89, "the logs of the NVIDIA H")],
)
def test_a_gpu_its_logs_and_a_pytorch_that_cannot_use_it(name, capability, logs, examine, monkeypatch):
    monkeypatch.setattr(doctor, "has_gpu", lambda: True)
    monkeypatch.setattr(doctor, "local_target", lambda kind: target.cuda_target(capability, name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    found = examine()
    assert found["GPU"].startswith(f"ok {name} (sm_{capability}), with {logs}")
    assert found["PyTorch"].endswith("cannot use the GPU: install a build of it for CUDA")


@pytest.mark.parametrize(
    ("variable", "value", "line", "said"),
    [
        ("PATH", "", "compiler", "not on the PATH: install it"),
        ("CXX", "no-such-compiler", "compiler", "no-such-compiler does not run: install g++"),
        ("TOPI_EXT_CACHE", "open", "cache", "Make it yours with mode 700"),
        ("TOPI_EXT_CACHE", "file/a\nb", "cache", r"file/a\nb: Not a directory. Set TOPI_EXT_CACHE"),
        ("TOPI_EXT_CACHE_MB", "1G", "cache", "must be a number of megabytes"),
    ],
)
def test_it_fails_if_nothing_can_be_built(variable, value, line, said, examine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    for name in ("CXX", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, value)
    found = examine(status=1)[line]
    assert found.startswith("ERROR") and said in found
