"""The baseline that speed goals are ratios of: gossip learning as research code writes it.

One nn.Module, optimizer and DataLoader a node, flattened models, and a Python loop over each node's
neighbours, with no attacker. It prints the median milliseconds a round.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.MaxPool2d(2), nn.Dropout2d(0.25),
        nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10),
    )  # fmt: skip


def model_named(name: str) -> nn.Module:
    from common.learning import models  # after torch, so that no setting of ours reaches it

    return cnn() if name == "cnn" else getattr(models, name)((1, 28, 28), 10)


def mean(own: Tensor, others: list[Tensor]) -> Tensor:
    return sum(others, own) / (len(others) + 1)


def scclip(own: Tensor, others: list[Tensor]) -> Tensor:
    steps = [other - own for other in others]
    return mean(own, [own + step * (1 / step.norm()).clamp(max=1) for step in steps])


def trimmed_mean(own: Tensor, others: list[Tensor]) -> Tensor:
    return torch.stack([own, *others]).sort(dim=0).values[1:-1].mean(dim=0)


RULES: dict[str, Callable[[Tensor, list[Tensor]], Tensor]] = {
    rule.__name__: rule for rule in (mean, scclip, trimmed_mean)
}


def batches(shard: Subset, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        yield from DataLoader(shard, batch_size=size, shuffle=True, drop_last=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds MNIST/raw")
    parser.add_argument("--model", choices=["cnn", "linear", "mlp", "resnet"], default="cnn")
    parser.add_argument("--rule", choices=RULES, default="mean")
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--neighbours", type=int, help="how many a node hears: all, unless set")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()

    to_input = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
    train = datasets.MNIST(args.data, transform=to_input, download=True)
    by_class = train.targets.argsort(stable=True).tensor_split(args.nodes)
    streams = [batches(Subset(train, shard.tolist()), args.batch) for shard in by_class]
    first = model_named(args.model).to(args.device)
    models = [copy.deepcopy(first) for _ in streams]
    optimizers = [torch.optim.SGD(it.parameters(), lr=0.01, momentum=0.9) for it in models]

    seconds = []
    for _ in range(args.rounds):
        start = time.perf_counter()
        for model, optimizer, stream in zip(models, optimizers, streams, strict=True):
            for _ in range(args.steps):
                images, labels = (it.to(args.device) for it in next(stream))
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
        with torch.no_grad():
            updates = [parameters_to_vector(it.parameters()) for it in models]
            for node, model in enumerate(models):
                others = (updates[:node] + updates[node + 1 :])[: args.neighbours]
                vector_to_parameters(RULES[args.rule](updates[node], others), model.parameters())
        if args.device.type == "cuda":
            torch.cuda.synchronize(args.device)
        seconds.append(time.perf_counter() - start)
    print(f"{1e3 * statistics.median(seconds):.2f}")


if __name__ == "__main__":
    main()
