"""Trains a torchvision ResNet in Relax, with PyTorch's optimiser. It runs on a GPU, or on the CPU."""

import torch
import torchvision
import tvm
from tvm import relax

import topi_ext.relax

STEPS, BATCH, SIDE, CLASSES = 5, 8, 64, 10


class WithLoss(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, labels):
        return torch.nn.functional.cross_entropy(self.network(images), labels)


def make_problem():
    """One random batch, for the network to learn by heart."""
    torch.manual_seed(0)
    network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], CLASSES)
    return WithLoss(network), torch.randn(BATCH, 3, SIDE, SIDE), torch.randint(CLASSES, (BATCH,))


def make_optimiser(model):
    return torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)


device, torch_device = (tvm.cuda(), "cuda") if torch.cuda.is_available() else (tvm.cpu(), "cpu")
model, images, labels = (one.to(torch_device) for one in make_problem())
mod = topi_ext.relax.training_step(torch.export.export(model, (images, labels)))
step = relax.VirtualMachine(tvm.compile(mod, tvm.target.Target.from_device(device)), device)["main"]

parameters, buffers, optimiser, losses = list(model.parameters()), list(model.buffers()), make_optimiser(model), []
for number in range(STEPS):
    arguments = (tvm.runtime.from_dlpack(one.detach()) for one in (images, labels, *parameters, *buffers))  # No copies.
    loss, *results = map(torch.from_dlpack, step(*arguments))
    for parameter, gradient in zip(parameters, results):
        parameter.grad = gradient
    for buffer, new in zip(buffers, results[len(parameters) :]):
        buffer.copy_(new)
    optimiser.step()
    losses.append(loss.item())
    print(f"Step {number}: loss {losses[-1]:.4f}")
