"""`multi_scale_deformable_attention`, and DCNv3 and DCNv4 on its kernels."""

import functools
import itertools
import json

import pytest
import torch
from support.rerouting import assert_same, deterministic_algorithms
from support.sampling import attention, attention_by_pytorch, attention_tensors
from support.tensors import DEVICES, assert_close, assert_matches_peer, output_and_gradients, random

import topi_ext.cli
import topi_ext.torch as ours

LEVELS = [(5, 6), (3, 2)]


def attend(value, locations, weights, levels=LEVELS, function=ours.multi_scale_deformable_attention, **options):
    return function(value, levels, locations, weights, **options)


by_pytorch = functools.partial(attend, function=attention_by_pytorch)


@pytest.mark.parametrize("device", DEVICES)
def test_half_values_with_float32_locations_and_sizes_in_any_form(device):
    inputs = attention_tensors(attention(LEVELS, 7, 2, 32, 4, ["float16", "float32", "float32"]), device)
    out, *grads = assert_matches_peer(attend, by_pytorch, inputs)
    assert [one.dtype for one in (out, *grads)] == [torch.float16, torch.float16, torch.float32, torch.float32]
    for levels in (torch.tensor(LEVELS), torch.tensor(LEVELS, dtype=torch.int32, device=device)):
        assert torch.equal(attend(*inputs, levels), out)
    other_levels = [(4, 8), (1, 4)]  # As many pixels, and so the same kernel.
    assert_close(attend(*inputs, other_levels), by_pytorch(*(one.double() for one in inputs), other_levels))


def test_levels_with_their_own_counts_have_derivatives_of_both_orders_and_transforms():
    inputs = [
        one.requires_grad_() for one in attention_tensors(attention(LEVELS, 3, 2, 2, [3, 1], ["float64"] * 3), "cpu")
    ]
    function = functools.partial(attend, points=[3, 1])
    assert_matches_peer(function, functools.partial(by_pytorch, points=[3, 1]), inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    want = torch.autograd.grad(function(*inputs).sin().sum(), inputs)
    torch.testing.assert_close(torch.func.grad(lambda *three: function(*three).sin().sum(), (0, 1, 2))(*inputs), want)
    torch.testing.assert_close(torch.vmap(function)(*(one[:, None] for one in inputs))[:, 0], function(*inputs))
    compiled = torch.compile(
        lambda *three: function(*three[:3], three[3]), backend="aot_eager", fullgraph=True, dynamic=True
    )
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs, LEVELS).sin().sum(), inputs), want)


@pytest.mark.parametrize(("batch", "queries"), [(0, 3), (2, 0)])
def test_no_image_or_no_query(batch, queries):
    inputs = torch.randn(batch, 36, 2, 4), torch.rand(batch, queries, 2, 2, 3, 2), torch.rand(batch, queries, 2, 2, 3)
    out, *grads = output_and_gradients(attend, inputs)
    assert out.shape == (batch, queries, 8)
    torch.testing.assert_close(grads, list(map(torch.zeros_like, inputs)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": torch.zeros(2, 35, 2, 4)}, "value must have 36 pixels"),
        ({"value": torch.zeros(2, 36, 8)}, r"value must have shape \(batch, pixels, heads, channels\)"),
        ({"levels": [(6, 6, 1)]}, "shapes must hold a height and a width"),
        ({"levels": [(6, 6), (0, 3)]}, "shapes must be at least 1"),
        ({"levels": torch.ones(2, 2)}, "shapes must be a tensor of integers"),
        ({"levels": [(6, 6)]}, r"locations must have shape \(2, queries, 2, 1, points, 2\)"),
        ({"points": [2, 1]}, r"locations must have shape \(2, queries, 2, 3, 2\)"),
        ({"points": [6]}, "points must have a count for each of 2 levels"),
        ({"weights": torch.zeros(2, 5, 2, 6)}, r"weights must have shape \(2, 5, 2, 2, 3\)"),
        ({"weights": None}, "weights must be a tensor"),
        ({"locations": torch.zeros(2, 5, 2, 2, 3, 2).double()}, "locations must be float32"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = dict(
        value=torch.zeros(2, 36, 2, 4), locations=torch.zeros(2, 5, 2, 2, 3, 2), weights=torch.zeros(2, 5, 2, 2, 3)
    )
    with pytest.raises((TypeError, ValueError), match=message):
        attend(**given | changes)


@pytest.mark.gpu
def test_new_sizes_never_wait_on_the_host_and_give_the_same_bits():
    levels = [(30, 40), (15, 20), (4, 5)]
    inputs = attention_tensors(attention(levels, 1520, 2, 32, 4, ["float32"] * 3), "cuda")
    grad, on_device = random((2, 1520, 64), "cuda"), torch.tensor(levels, device="cuda")
    want = output_and_gradients(functools.partial(by_pytorch, levels=levels), [one.double() for one in inputs], grad)
    with deterministic_algorithms():
        first = output_and_gradients(functools.partial(attend, levels=levels), inputs, grad)
        torch.cuda.set_sync_debug_mode("error")
        try:
            attend(*inputs, [(40, 30), (20, 15), (5, 4)])
            others = [output_and_gradients(functools.partial(attend, levels=on_device), inputs, grad) for _ in range(9)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for got, wanted in zip(first, want):
        assert_close(got, wanted, 2e-4)
    for other in others:
        assert_same(other, first, 0)


def test_a_workload_file(tmp_path):
    layer = {"op": "multi_scale_deformable_attention", "batch": 2, "levels": LEVELS, "heads": 2, "head_channels": 32}
    path = tmp_path / "layers.json"
    path.write_text(json.dumps([{**layer, "points": 4, "queries": 7, "spread": 2.0, "layout": "channels_first"}]))
    assert topi_ext.cli.main(["check", str(path), "--dtypes", "float16", "--target", "llvm"]) == 0


# Kernel, stride, padding and dilation, each for the height and the width.
WINDOW = (3, 2, 1, 2, 1, 1, 1, 3)


def dcn_by_loops(x, offset, mask, scale, removes_centre):
    """Two groups, a tap at a time. A tap at or before -1 is skipped."""
    (rows, columns, *strides), pads, gaps = WINDOW[:4], WINDOW[4:6], WINDOW[6:]
    taps = [(row, column) for column in range(columns) for row in range(rows)]
    taps = [tap for tap in taps if not (removes_centre and tap == (rows // 2, columns // 2))]
    out, (height, width) = x.new_zeros(*offset.shape[:3], 2, x.shape[3] // 2), x.shape[1:3]
    x, offset, mask = x.unflatten(3, (2, -1)), offset.unflatten(3, (2, -1, 2)), mask.unflatten(3, (2, -1))
    for n, *pixel, group, number in itertools.product(*map(range, mask.shape)):
        at = []
        for axis, count in enumerate((rows, columns)):
            half, moved = gaps[axis] * (count - 1) // 2, offset[n, *pixel, group, number, 1 - axis]
            centre = pixel[axis] * strides[axis] - pads[axis] + half
            at.append(centre + (taps[number][axis] * gaps[axis] - half + moved) * scale)
        for y, across in itertools.product(*((int(one.floor()), int(one.floor()) + 1) for one in at)):
            if min(at) > -1 and 0 <= y < height and 0 <= across < width:
                shares = [one - own + 1 if own > one else own + 1 - one for one, own in zip(at, (y, across))]
                out[n, *pixel, group] += shares[0] * shares[1] * mask[n, *pixel, group, number] * x[n, y, across, group]
    return out.flatten(3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("spread", "scale"), [(1.0, 1.5), (0.0, 1.0)], ids=["moved", "as initialised"])
def test_dcnv3_and_dcnv4(device, spread, scale):
    x, offset, mask = (random(shape, "cpu").to(device) for shape in ((1, 3, 5, 8), (1, 3, 2, 20), (1, 3, 2, 10)))
    inputs, options = [x, offset * spread, mask], (*WINDOW, 2, 4, scale, 256, 1)

    def packed(x, offset, mask):
        by_group = torch.cat([offset.unflatten(3, (2, -1)), mask.unflatten(3, (2, -1))], -1).flatten(3)
        return ours.dcnv4(x, torch.nn.functional.pad(by_group, (0, 2)), *options)

    for function in (lambda *three: ours.dcnv3(*three, *options), packed):
        assert_matches_peer(function, lambda *three: dcn_by_loops(*three, scale, True), inputs)


def test_dcn_names_the_shape_that_it_expects():
    x, options = torch.zeros(1, 3, 5, 8), (*WINDOW, 2, 4, 1.0)
    with pytest.raises(ValueError, match=r"offset must have shape \(1, 3, 2, 24\)"):
        ours.dcnv3(x, torch.zeros(1, 3, 2, 20), torch.zeros(1, 3, 2, 12), *options)
    with pytest.raises(ValueError, match=r"offset_mask must have shape \(1, 3, 2, 36\)"):
        ours.dcnv4(x, torch.zeros(1, 3, 2, 32), *options)
    with pytest.raises(ValueError, match=r"input must have shape \(batch, height, width, 8\)"):
        ours.dcnv4(x.permute(0, 3, 1, 2), torch.zeros(1, 3, 2, 40), *options)
