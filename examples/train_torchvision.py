"""Records a training step of a torchvision model, tunes the workloads that it ran, and trains with the result.

Any other arguments go to `topi-ext tune`. With no GPU it runs too, but trains on PyTorch's own kernels.
"""

import argparse
import subprocess
import sys

import torch
import torch.nn.functional as F
import torchvision

import topi_ext.torch
from topi_ext import autotvm

WORKLOADS, LOG = "step.json", "step.jsonl"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="mobilenet_v3_small", choices=torchvision.models.list_models(torchvision.models), metavar="NAME"
)
parser.add_argument("--batch", type=int, default=64)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--budget", default="1m", help="how long to tune")
args, tune_args = parser.parse_known_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.get_model(args.model, num_classes=10).to(device, memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters())
images = torch.randn(args.batch, 3, args.size, args.size).to(device, memory_format=torch.channels_last)
labels = torch.randint(10, (args.batch,), device=device)


def step() -> float:
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


with topi_ext.torch.record(WORKLOADS):
    first_loss = step()

topi_ext.torch.wait()  # Builds in the background would take cores from the tuner.
tune = [sys.executable, "-m", "topi_ext", "tune", WORKLOADS, "--log", LOG, "--budget", args.budget]
subprocess.run([*tune, *tune_args], check=True)

with autotvm.apply_history_best(LOG), topi_ext.torch.enable():
    last_loss = step()
    topi_ext.torch.wait()  # Optional: until a layer's kernel is built, the stock one runs.
    topi_ext.torch.report(clear=True)
    for _ in range(args.steps):
        last_loss = step()
    print(topi_ext.torch.report().summary())
print(f"The loss went from {first_loss:.3f} to {last_loss:.3f}")
