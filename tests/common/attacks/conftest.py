import pytest
import torch


@pytest.fixture
def models():
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(5000, generator=generator)
    steps = torch.randn(5000, generator=generator) + torch.randn(8, 5000, generator=generator)
    return start + 0.1 * steps, start
