"""What only a device shows of `enable()`: CUDA's dispatch keys, autograd's threads, streams and capture.

The tests share one model under autocast, so that its kernels are built once, side by side.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.rerouting import (
    REROUTING,
    accumulated_step,
    assert_all_passes_were_ours,
    assert_same,
    deterministic_algorithms,
    net_and_input,
    process_group,
    ran_ours,
    step,
)
from torch.utils.checkpoint import checkpoint

import topi_ext.torch as ours

pytestmark = [pytest.mark.gpu, *REROUTING]
DEVICE = "cuda"
ROUNDING = 0.02


def mixed(call):
    return torch.autocast(DEVICE, torch.float16, cache_enabled=False)(lambda x: call(x))


def warm_up(work):
    for _ in range(3):
        work()
    ours.wait()
    ours.report(clear=True)


@pytest.fixture
def warm():
    """The model under `enable()` with its kernels built, its input, and the results of a stock step."""
    net, x = net_and_input(DEVICE)
    want = step(net, x, mixed(net))
    with ours.enable():
        warm_up(lambda: step(net, x, mixed(net)))
        yield net, x, want


def test_a_step_matches_stock(warm):
    net, x, want = warm
    assert_same(step(net, x, mixed(net)), want, ROUNDING)
    assert_all_passes_were_ours()
    assert_same(step(net, x, mixed(lambda x: checkpoint(net, x, use_reentrant=False))), want, ROUNDING)
    assert_all_passes_were_ours()
    assert_same(mixed(lambda x: step(net, x))(x), want, ROUNDING)  # Backward inside autocast too.
    assert_all_passes_were_ours()
    with torch.inference_mode():
        assert_same([mixed(net)(x)], want[:1], ROUNDING)
    assert ran_ours() == {"conv2d", "deformable_conv2d", "resize", "roi_align"}


def test_kernels_wait_their_turn_on_a_side_stream(warm):
    net, x, want = warm
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        step(net, late.clone().requires_grad_(), mixed(net))  # Later allocations need not wait for the device.
        torch.cuda._sleep(200_000_000)  # A kernel on another stream would run meanwhile, and read zeros.
        got = step(net, late.copy_(x.detach()).requires_grad_(), mixed(net))
    side.synchronize()
    assert_same(got, want, ROUNDING)
    assert_all_passes_were_ours()


def test_distributed_data_parallel(warm):
    net, x, want = warm
    with process_group("nccl"):
        parallel = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
        for _ in range(2):
            assert_same(accumulated_step(net, x, mixed(parallel)), want, ROUNDING, strides=False)
    assert_all_passes_were_ours()


def test_inductor_compiles_one_graph_around_our_kernels(warm):
    net, x, want = warm
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):  # Starting its workers takes longer than these kernels.
        compiled = mixed(torch.compile(net, fullgraph=True))
        warm_up(lambda: step(net, x, compiled))
    got = step(net, x, compiled)
    # As with stock kernels, a compiled `interpolate` is not widened.
    assert_same([got[0].float(), *got[1:]], want, 2 * ROUNDING, strides=False)
    assert_all_passes_were_ours()


def test_deterministic_mode_repeats_its_bits(warm, monkeypatch):
    net, x, want = warm
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with deterministic_algorithms():
        first, second = (step(net, x, mixed(net)) for _ in range(2))
    assert_same(first, second, 0)
    assert_same([first[0].float(), *first[1:]], want, 2 * ROUNDING, strides=False)
    assert_all_passes_were_ours()


def test_a_cuda_graph_captures_our_kernels_even_at_their_first_launch(warm):
    net, x, want = warm
    static, graph = torch.zeros_like(x).requires_grad_(), torch.cuda.CUDAGraph()
    resize = functools.partial(F.interpolate, size=7, mode="bicubic")
    want = [*want, resize(x.detach())]  # Stock, while ours is built.
    with torch.cuda.graph(graph):
        got = [*step(net, static, mixed(net)), resize(static.detach())]
    assert ours.report()[-1][3:5] == (1, 1), str(ours.report())
    assert_all_passes_were_ours()
    static.detach().copy_(x.detach())
    graph.replay()
    assert_same(got, want, ROUNDING)
