import torch


class Rule:
    """A rule that keeps its state off the GPU."""

    def __init__(self):
        self.last = torch.zeros(1)

    def __call__(self, updates):
        self.last = 0.5 * self.last + 0.5 * updates.mean(0).cpu()
        return self.last
