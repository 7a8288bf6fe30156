import dataclasses
import json

import numpy as np
import pytest
from support.deform import NARROW_CHANNELS, WIDE_CHANNELS, layer, random_deform
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at

from topi_ext import autotvm, strategy
from topi_ext.kernels.hopper import is_hopper
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.workload import LAYOUTS, relative_error

TEMPLATES = {
    "fused": "forward",
    "columns": "forward",
    "direct": "forward",
    "fused_weight": "backward_weight",
    "columns_weight": "backward_weight",
    "direct_weight": "backward_weight",
    "atomic": "backward_data",
}
DTYPES = ["float16", "float32", "bfloat16", "float32"]  # The seeds give the first float32 TF32, and not the second.
each_site = pytest.mark.parametrize("site", CUDA_SITES)


def template_cases():
    """Seeds 0 to 7 cover every dtype in both layouts. The emulator is slow, so it takes a few for each template."""
    for position, name in enumerate(TEMPLATES):
        for seed in (position, (position + 3) % 8):
            yield "emulated", name, seed
        for seed in range(8):
            yield pytest.param("gpu", name, seed, marks=pytest.mark.gpu)


def default_of(task, name):
    return default_config(task, f"deform_{name}.cuda")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("seed", [1, 3, 6])
def test_cpu(direction, seed):
    task = task_at("cpu", random_deform(seed, direction))
    check("cpu", task, random_config(task, "deform.cpu", seed))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_cpu_reads_bfloat16_offsets_and_masks(direction):
    task = task_at("cpu", layer([2, 4, 5, 6], [4, 4, 3, 3], 1, 1, direction=direction, dtype="bfloat16"))
    check("cpu", task, task.defaults()[0])


@each_site
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_general(site, direction):
    task = task_at(site, random_deform(1, direction))
    check(site, task, default_of(task, "general"))


@pytest.mark.parametrize(("site", "name", "seed"), list(template_cases()))
def test_template(site, name, seed):
    channels = NARROW_CHANNELS if "direct" in name else WIDE_CHANNELS
    task = task_at(site, random_deform(seed, TEMPLATES[name], channels, DTYPES))
    check(site, task, random_config(task, f"deform_{name}.cuda", seed), repeatable=name != "atomic")


def fusion_cases():
    yield "cpu", "deform.cpu", 1
    for position, name in enumerate(["general", "fused", "fused_wgmma", "columns", "columns_wgmma", "direct"]):
        yield "emulated", f"deform_{name}.cuda", position % 4
        yield from (pytest.param("gpu", f"deform_{name}.cuda", seed, marks=pytest.mark.gpu) for seed in range(4))


@pytest.mark.parametrize(("site", "name", "seed"), list(fusion_cases()))
def test_forward_takes_an_epilogue_and_another_layout(site, name, seed):
    groups, (inputs, outputs) = (8, (2, 2)) if "direct" in name else (2, (64, 24))
    options = dict(dtype=["float16", "bfloat16", "float32"][seed % 3], layout=LAYOUTS[seed % 2], tf32=True)
    plain = layer([3, groups * inputs, 5, 6], [groups * outputs, inputs, 2, 2], 1, 1, 1, groups, **options)
    epilogue = [("scale", "bias", "add", "relu"), ("bias",)][seed == 1]
    task = task_at(site, dataclasses.replace(plain, epilogue=epilogue, mixed_layouts=seed < 2))
    if task.declined.get(name) == "needs sm_90a":
        pytest.skip("needs Hopper")
    check(site, task, random_config(task, name, seed))


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5, 8, 10, 13])
@each_site
def test_windows(site, seed):
    workload = random_deform(seed, "backward_data", WIDE_CHANNELS, DTYPES).for_pass("backward_data", seed % 3 != 1)
    task = task_at(site, workload)
    check(site, task, random_config(task, "deform_windows.cuda", seed), repeatable=workload.deterministic)


@each_site
@pytest.mark.parametrize(
    ("name", "dtype", "change"),
    [
        ("columns_weight", "float16", {"tile": (128, 128)}),
        ("columns_weight", "float32", {"tile": (128, 144)}),
        ("columns_weight", "float32", {"tile": (64, 192)}),
        ("fused_weight_wgmma", "float16", {"filters": 128}),
        ("fused_weight_wgmma", "bfloat16", {"filters": 64, "in_flight": 2}),
        ("windows", "float16", {"tile": (64, 128)}),
        ("windows", "float32", {"tile": (128, 64)}),
    ],
)
def test_warpgroups_in_the_gradients(site, name, dtype, change):
    options = dict(direction="backward_weight" if "weight" in name else "backward_data", dtype=dtype, tf32=True)
    task = task_at(site, layer([2, 80, 7, 6], [2 * 134, 40, 1, 3], 1, 1, 1, 2, **options))
    if not is_hopper(task.target):
        pytest.skip("needs a Hopper GPU")
    config = default_of(task, name)
    config.values.update(change)
    check(site, task, config, repeatable=name != "windows")


@each_site
@pytest.mark.parametrize(
    ("name", "dtype", "layout", "change"),
    [
        ("fused", "float16", "channels_first", {"pixels": 128}),
        ("fused", "float32", "channels_last", {}),
        ("columns", "bfloat16", "channels_last", {}),
        ("columns", "float32", "channels_first", {"tile": (128, 64)}),
    ],
)
def test_warpgroups(site, name, dtype, layout, change):
    workload = layer([2, 72, 5, 7], [44, 72, 2, 2], 1, 1, dtype=dtype, layout=layout, offset_groups=3, tf32=True)
    task = task_at(site, workload)
    if f"deform_{name}_wgmma.cuda" in task.declined and site == "gpu":
        pytest.skip("needs a Hopper GPU")
    config = default_of(task, f"{name}_wgmma")
    config.values.update(change)
    check(site, task, config)


@each_site
@pytest.mark.parametrize(("name", "dtype"), [("columns", "float16"), ("columns_weight", "float32")])
def test_columns_use_plain_weights_where_they_lie(site, name, dtype):
    workload = layer([2, 32, 5, 7], [40, 32, 3, 3], 1, 1, direction=TEMPLATES[name], dtype=dtype, tf32=True)
    task = task_at(site, workload)
    assert len(task.program(default_of(task, name)).scratch) == 2 + (name == "columns_weight")
    check(site, task, default_of(task, name))


@each_site
@pytest.mark.parametrize("filters", [24, 48])
def test_a_lone_image_and_its_gradient_share_one_copy(site, filters):
    workload = layer([1, 32, 9, 7], [filters, 32, 3, 3], 1, 1, direction="backward_weight", dtype="float16")
    task = task_at(site, workload)
    assert len(task.program(default_of(task, "columns_weight")).scratch) == 2
    check(site, task, default_of(task, "columns_weight"))


@each_site
@pytest.mark.parametrize("name", ["columns", "columns_weight", "atomic"])
def test_a_workspace_limit_gives_chunks_with_a_ragged_last_one(site, name):
    options = dict(direction=TEMPLATES[name], dtype="float16", layout="channels_last")
    task = task_at(site, layer([5, 8, 6, 8], [8, 8, 2, 2], **options))
    whole = default_of(task, name)
    limit = task.workspace(whole) * 0.55
    lean = task.within(whole, limit)
    assert (whole["chunk"].val, lean["chunk"].val) == (5, 2)
    assert task.workspace(lean) <= limit
    check(site, task, lean, repeatable=name != "atomic")


@each_site
@pytest.mark.parametrize("name", ["atomic", "windows"])
def test_samples_piled_into_one_cell(site, name):
    workload = layer([2, 4, 9, 8], [4, 4, 3, 3], 1, 1, dtype="float32", tf32=name == "windows")
    workload = workload.for_pass("backward_data", deterministic=name != "atomic")
    grad, data, kernel, offset, mask = workload.sample_inputs(rng := np.random.default_rng(0))
    starts = np.indices((3, 3)).reshape(2, 9, 1, 1) + np.indices((9, 8))[:, None] - 1
    offset[1] = (rng.uniform(3.1, 3.9, starts.shape) - starts).swapaxes(0, 1).reshape(18, 9, 8)
    grad[1, 0] *= 1e6
    inputs, task = [grad, data, kernel, offset, mask], task_at(site, workload)
    got, want = run(site, task, default_of(task, name), inputs, workload.deterministic), workload.reference(*inputs)
    for image in range(2):
        assert relative_error([a[image] for a in got], [a[image] for a in want]) < (2e-3 if workload.tf32 else 1e-5)


@each_site
@pytest.mark.parametrize("name", ["fused", "atomic", "windows"])
def test_whole_and_non_finite_offsets(site, name):
    options = dict(direction=TEMPLATES.get(name, "backward_data"), dtype="float32", tf32=name == "windows")
    workload = layer([2, 4, 4, 4], [4, 4, 2, 2], 1, 1, **options)
    *dense, offset, mask = workload.sample_inputs(np.random.default_rng(0))
    offset[1] = np.round(offset[1])
    for i, value in enumerate([np.nan, np.inf, -np.inf, 3e9, -3e38]):
        offset[0, i, i, i] = value
    inputs, task = [*dense, offset, mask], task_at(site, workload)
    for got, want in zip(run(site, task, default_of(task, name), inputs, False), workload.reference(*inputs)):
        np.testing.assert_allclose(got, want, atol=1e-2 if workload.tf32 else 1e-4)


@pytest.mark.parametrize(
    ("weight", "groups", "offset_groups", "size", "chosen"),
    [
        ([128, 128], 1, 1, 100, ["fused_wgmma", "fused_data", "fused_weight_wgmma"]),
        ([512, 512], 1, 1, 25, ["columns_wgmma", "windows", "columns_weight"]),
        ([64, 128], 1, 16, 64, ["fused_wgmma", "atomic", "fused_weight_wgmma"]),
        ([256, 1], 256, 1, 28, ["direct", "windows", "direct_weight"]),
        ([64, 512], 1, 32, 32, ["fused_wgmma", "planes", "planes_weight"]),
    ],
)
def test_defaults_suit_the_layer(weight, groups, offset_groups, size, chosen):
    shapes = [2, weight[1] * groups, size, size], [*weight, 3, 3]
    workload = layer(*shapes, 1, 1, 1, groups, offset_groups=offset_groups, dtype="float16")
    for direction, name in zip(DIRECTIONS, chosen):
        assert task_at("emulated", workload.for_pass(direction)).defaults()[0].implementation == f"deform_{name}.cuda"


@pytest.mark.parametrize(("dtype", "chunk"), [("float16", 2), ("float32", 1)])
def test_a_copy_of_the_weights_counts_against_the_chunk(dtype, chunk):
    """Only float32 needs one, and beside it two images' columns would take more memory than torchvision does."""
    options = dict(dtype=dtype, layout="channels_last", kernel_layout="OKI", tf32=True, masked=False)
    workload = layer([2, 512, 25, 42], [512, 512, 3, 3], 1, 1, direction="backward_data", **options)
    assert task_at("emulated", workload).defaults()[0]["chunk"].val == chunk


def test_a_deterministic_workload_declines_atomics():
    workload = layer([1, 8, 8, 8], [8, 8, 3, 3], dtype="float16").for_pass("backward_data", deterministic=True)
    task = task_at("emulated", workload)
    assert "no fixed order" in task.declined["deform_atomic.cuda"]
    assert task.defaults()[0] == default_of(task, "windows")


def test_the_strategy_respects_a_workspace_limit():
    workload = layer([8, 64, 32, 32], [64, 64, 3, 3], 1, 1, direction="backward_data", dtype="float16")
    target, old = task_at("emulated", workload).target, strategy.set_workspace_limit(3 << 20)
    try:
        task, choice = strategy.select_implementation(workload, target)
    finally:
        strategy.set_workspace_limit(old)
    assert choice.config.implementation == "deform_windows.cuda"
    assert choice.config["chunk"].val < workload.batch
    assert task.workspace(choice.config) <= 3 << 20 < task.workspace(task.defaults()[0])


def test_a_record_with_a_former_knob_still_serves(tmp_path):
    task = task_at("emulated", layer([1, 8, 8, 8], [8, 8, 3, 3], dtype="float16"))
    record = {"format": 1, "device": task.device, "workload": task.workload.to_json(), "time_us": 9.0, "timestamp": 0}
    record |= {"implementation": "deform_general.cuda", "implementation_version": 1, "config": {"threads": 256}}
    (tmp_path / "log").write_text(json.dumps(record | {"versions": {}}) + "\n")
    with autotvm.apply_history_best(tmp_path / "log"):
        _, (config, reason) = strategy.select_implementation(task.workload, task.target)
    assert (config.implementation, reason.split()[0]) == ("deform_general.cuda", "recorded")
    assert task.program(config).func.script() == task.program(default_of(task, "general")).func.script()


def test_a_record_of_a_former_implementation_is_read_and_passed_over(tmp_path):
    task = task_at("emulated", layer([1, 64, 8, 8], [8, 64, 3, 3], direction="backward_data", dtype="float32"))
    config = {"chunk": 1, "lanes": 8, "run": 1, "slots": 2, "tile": [64, 64, 2, 2]}
    record = {"format": 1, "device": task.device, "workload": task.workload.to_json(), "time_us": 9.0, "timestamp": 0}
    record |= {"implementation": "deform_sorted.cuda", "implementation_version": 1, "config": config, "versions": {}}
    (tmp_path / "log").write_text(json.dumps(record) + "\n")
    assert [result.seconds for _, result in autotvm.record.load_from_file(tmp_path / "log")] == [pytest.approx(9e-6)]
    with pytest.warns(UserWarning, match="no usable record"), autotvm.apply_history_best(tmp_path / "log"):
        _, (chosen, _) = strategy.select_implementation(task.workload, task.target)
    assert task.is_legal(chosen)
