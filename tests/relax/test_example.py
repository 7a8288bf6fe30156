import runpy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tvm
from torchvision.ops import deform_conv2d

from topi_ext import autotvm

from .graphs import doubles


def test_the_examples_losses_follow_pytorchs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "relax_train.py"))
    example["measure"].close()
    x, y, *weights = doubles([example["images"], example["wanted"], *example["initial"].values()])
    losses = []
    for _ in range(example["STEPS"]):
        offsets_and_mask, deformable, grouped = leaves = [weight.detach().requires_grad_() for weight in weights]
        offset, mask = F.conv2d(x, offsets_and_mask).split(18, 1)
        features = deform_conv2d(x, offset, deformable, padding=1, mask=mask.sigmoid()).relu()
        loss = F.mse_loss(F.conv2d(F.interpolate(features, 16, mode="bilinear"), grouped, padding=1, groups=2), y)
        loss.backward()
        weights = [leaf - example["LEARNING_RATE"] * leaf.grad for leaf in leaves]
        losses.append(loss.item())
    np.testing.assert_allclose(example["losses"], losses, rtol=1e-4)
    assert losses[-1] < 0.9 * losses[0]
    for_a_gpu = tvm.compile(example["mod"], tvm.target.Target({"kind": "cuda", "arch": "sm_90"})).mod.imports[0]
    assert any("topi_ext_deformable_conv2d" in one.inspect_source("cuda") for one in for_a_gpu.imports)
    records = list(autotvm.record.load_from_file(example["LOG"]))
    assert len({inp.key for inp, result in records if not result.error_no}) == example["TASKS_TUNED"]


def test_a_torchvision_model_trains_in_relax_as_in_pytorch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_in_relax.py"))
    model, *batch = example["make_problem"]()
    optimiser, losses = example["make_optimiser"](model), []
    for _ in range(example["STEPS"]):
        optimiser.zero_grad()
        (loss := model(*batch)).backward()
        optimiser.step()
        losses.append(loss.item())
    np.testing.assert_allclose(example["losses"], losses, rtol=1e-2)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(example["buffers"], list(model.buffers()), atol=1e-2, rtol=1e-2)
