import csv
import sys
import warnings

import pytest
import torch
import torchvision
from torch.export import Dim
from tvm import ir, relax, te

import topi_ext.relax
from topi_ext.cli import main
from topi_ext.cli.output import Table

STEM = "conv2d 3x2x6x8 4x2x3x3 > 3x4x6x8 float32 channels_first"
BLOCK = "conv2d 3x4x6x8 4x4x1x1 > 3x4x6x8 float32 channels_first"


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(2, 4, 3, padding=1)
        self.blocks = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 1))

    def forward(self, image, gain, power=2):
        return self.blocks(self.stem(image * gain).relu()) ** power


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("models"), (torch.randn(2, 2, 5, 7), torch.randn(2, 1, 1, 1))
    batch = Dim("batch")
    symbolic = {"image": {0: batch, 2: Dim.AUTO, 3: Dim.AUTO}, "gain": {0: batch}, "power": None}
    program = torch.export.export(Network(), inputs, {"power": 3}, dynamic_shapes=symbolic)
    torch.export.save(program, folder / "model.pt2")
    axes = {"image": {0: "batch", 2: "height", 3: "width"}, "gain": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Network(), inputs, folder / "model.onnx", dynamo=False, input_names=[*axes], dynamic_axes=axes
        )
    return folder


def labels(capsys, path, *flags):
    assert main(["explain", str(path), "--target", "llvm", "--passes", "forward", *flags]) == 0
    return [line for line in capsys.readouterr().out.splitlines() if line[0] != " "]


@pytest.mark.parametrize(
    ("suffix", "shape", "names"),
    [
        ("pt2", "image=3x2x6x8", ["stem", "blocks.0", "blocks.2"]),
        ("onnx", "Image=[3, 2, 6, 8]", ["/stem/Conv", "/blocks/blocks.0/Conv", "/blocks/blocks.2/Conv"]),
    ],
)
def test_rows_have_the_layers_names_and_the_given_shapes(suffix, shape, names, models, capsys):
    path = models / f"model.{suffix}"
    assert labels(capsys, path, "--shape", shape) == [f"{names[0]} {STEM}", f"{names[1]} (+1) {BLOCK}"]
    assert labels(capsys, path, "--shape", shape, "--only", r"blocks\.2") == [f"{names[2]} {BLOCK}"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], "input 'image' is ?x2x?x?, so give it a static shape"),
        (["3x2x6x8"], "a shape must name its input; the inputs are image (?x2x?x?), gain (?x1x1x1)"),
        (["picture=3x2x6x8"], "no input is named 'picture'"),
        (["image=3x3x6x8"], "input 'image' is ?x2x?x?, and so cannot be 3x3x6x8"),
        (["image=2x6x8"], "and so cannot be 2x6x8"),
        (["gain=3x1x1x1"], "input 'image' is ?x2x?x?, and needs a shape too"),
        (["image=3x2x6x8", "gain=4x1x1x1"], "makes the length batch both 3 and 4"),
        (["image=3x2x6x8", "image=3x2x6x9"], "gives one input two shapes"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused_in_one_line(shapes, message, models, capsys):
    assert main(["explain", str(models / "model.onnx"), *(f"--shape={shape}" for shape in shapes)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_shape_is_refused_if_malformed_or_for_a_list_of_layers(capsys):
    assert main(["explain", "--shape", "1x2"]) == 1
    assert "leave out --shape" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["explain", "--shape", "image=8x0x3"])
    assert "must be like 8x3x224x224" in capsys.readouterr().err


def test_a_saved_module_takes_a_shape_and_warns_of_layers_that_need_one(tmp_path):
    x, y, w = (
        relax.Var(name, relax.TensorType(shape, "float32"))
        for name, shape in (("x", (1, 2, te.var("width", "int64"))), ("y", (1, 2, 5)), ("w", (3, 2, 3)))
    )
    builder = relax.BlockBuilder()
    with builder.function("main", [x, y, w]):
        builder.emit_func_output([builder.emit(relax.op.nn.conv1d(one, w)) for one in (x, y)])
    (path := tmp_path / "model.json").write_text(ir.save_json(builder.get()))
    with pytest.warns(UserWarning, match="layers of a symbolic size are left out; input 'x' is 1x2x?"):
        assert [one.size for one in topi_ext.relax.workloads_in_file(path, False)] == [(5,)]
    assert [one.size for one in topi_ext.relax.workloads_in_file(path, False, {"x": (1, 2, 9)})] == [(9,), (5,)]


def test_a_tuned_row_ends_as_that_of_logs_show_and_serves_the_other_commands(models, tmp_path, capsys):
    log = str(tmp_path / "log.jsonl")
    common = [str(models / "model.pt2"), "--shape=image=3x2x6x8", "--only=stem", "--passes=forward", "--target=llvm"]
    assert main(["tune", *common, "--trials=1", "--log", log]) == 0
    assert f"\nstem {STEM}  " in capsys.readouterr().out
    assert main(["logs", "show", log]) == 0
    assert f"\n{STEM}  " in capsys.readouterr().out
    for command in ("compile", "check"):
        assert main([command, *common, "--log", log]) == 0
        printed = capsys.readouterr()
        assert (f"\nstem {STEM}  " in printed.out, printed.err) == (True, "")


def test_bench_times_each_pytorch_call_once_and_names_what_has_none(tmp_path, capsys):
    class Deforming(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.uneven, self.deform = torch.nn.Conv2d(2, 2, 2, padding="same"), torchvision.ops.DeformConv2d(2, 2, 1)

        def forward(self, image):
            return self.deform(image, self.uneven(image))

    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(Deforming(), (torch.randn(1, 2, 4, 4),)), tmp_path / "model.pt2")
    assert main(["bench", str(tmp_path / "model.pt2"), "--target=llvm", "--out", str(tmp_path / "rows.csv")]) == 0
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [(row["name"], row["pass"]) for row in rows] == [("deform", "forward"), ("deform", "backward")]
    assert max(float(row["error"]) for row in rows) < 1e-5
    assert capsys.readouterr().err.count("is left out, since no PyTorch call runs") == 3


@pytest.mark.parametrize(("is_terminal", "columns", "lines"), [(True, 40, 5), (True, 100, 2), (False, 40, 2)])
def test_a_table_fits_a_terminal_and_keeps_its_rows_whole_in_a_pipe(is_terminal, columns, lines, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("COLUMNS", str(columns))
    Table([STEM], ("time", 8), ("implementation", -24)).add(STEM, 1.5, "conv.cpu")
    printed = capsys.readouterr().out
    assert printed.split() == ["layer", "time", "implementation", *STEM.split(), "1.5", "conv.cpu"]
    assert len(printed.splitlines()) == lines
    assert not is_terminal or max(map(len, printed.splitlines())) <= columns
