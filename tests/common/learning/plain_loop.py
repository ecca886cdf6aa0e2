"""Learning on the complete graph as a PyTorch tutorial would write it: one module a node."""

import torch
from torch.nn import functional


def plain_loss(output, labels):
    logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    if logits.numel() == len(labels):
        return functional.binary_cross_entropy_with_logits(logits.flatten(), labels.float())
    return functional.cross_entropy(logits, labels)


def plain_loop(build, examples, nodes, rounds, *, local_steps=1, **sgd):
    """The first node's state dict. `examples(node, step)` gives a batch."""
    modules = [build().train() for _ in range(nodes)]
    optimizers = [torch.optim.SGD(module.parameters(), **sgd) for module in modules]
    for round in range(rounds):
        for node, (module, optimizer) in enumerate(zip(modules, optimizers, strict=True)):
            for step in range(round * local_steps, (round + 1) * local_steps):
                inputs, labels = examples(node, step)
                optimizer.zero_grad()
                plain_loss(module(inputs), labels).backward()
                optimizer.step()
        states = [module.state_dict() for module in modules]
        means = {
            name: torch.stack([state[name] for state in states]).mean(0)
            for name, tensor in states[0].items()
            if tensor.is_floating_point()
        }
        for module in modules:
            module.load_state_dict(means, strict=False)
    return modules[0].state_dict()
