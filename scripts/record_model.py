"""Prints the convolutions of a torchvision classifier's training step as a workload file, with their counts.

python scripts/record_model.py resnext50_32x4d > benchmarks/resnext50_step.json
"""

import argparse
import json
from collections import Counter

import torch
import torchvision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=torchvision.models.list_models(torchvision.models), metavar="model")
    parser.add_argument("--batch", type=int, default=64)
    args = parser.parse_args()
    counts, names = Counter(), {}

    def note(conv: torch.nn.Conv2d, inputs: tuple[torch.Tensor]) -> None:
        layer = {"op": "conv2d", "input": inputs[0].shape, "weight": conv.weight.shape}
        layer |= {name: getattr(conv, name) for name in ("stride", "padding", "dilation", "groups")}
        layer |= {} if inputs[0].requires_grad else {"passes": ["forward", "weight"]}
        counts[json.dumps(layer)] += 1
        names.setdefault(json.dumps(layer), paths[conv])

    with torch.device("meta"):
        model = torchvision.models.get_model(args.model)
        paths = {module: path for path, module in model.named_modules() if isinstance(module, torch.nn.Conv2d)}
        for conv in paths:
            conv.register_forward_pre_hook(note)
        model(torch.empty(args.batch, 3, 224, 224))
    entries = (json.dumps({"name": names[layer], **json.loads(layer), "count": n}) for layer, n in counts.items())
    print("[", ",\n".join(entries), "]", sep="\n")


if __name__ == "__main__":
    main()
