"""Randomness that two runs can share.

Every draw has its own stream, keyed by seed, purpose and position (node, round). So changing the
attack, the graph or the number of threads moves no minibatch, and a resumed run needs no saved
generator.
"""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    key = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *position))
    return np.random.Generator(np.random.SFC64(key))


def seed_for(seed: int, purpose: str, *position: int) -> int:
    """A seed for a library that wants an integer."""
    return int(stream(seed, purpose, *position).integers(2**32))


def uniform(like: Tensor, seed: int, purpose: str, *position: int) -> Tensor:
    """One row of noise in [0, 1), as wide as `like`. It is the same on any device."""
    noise = stream(seed, purpose, *position).random((1, like.shape[-1]), dtype=np.float32)
    return upload(noise, like.device).to(like.dtype)


def uniform_by_key(keys: np.ndarray, seed: int, purpose: str, *position: int) -> np.ndarray:
    """A number in [0, 1) for each key, whichever others are asked for: SplitMix's mixing."""
    base = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *position))
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + base.generate_state(
        1, np.uint64
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return (mixed >> np.uint64(11)) * 2.0**-53


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@contextlib.contextmanager
def seeded_globals(seed: int, purpose: str, *position: int) -> Iterator[None]:
    """Make code that draws from the global generators repeatable, and leave them as they were."""
    value = seed_for(seed, purpose, *position)
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(value)
        if gpus:
            torch.cuda.manual_seed(value)
        random.seed(value)
        np.random.seed(value)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def global_generators() -> list[object]:
    """Their states, to tell whether any has been drawn from."""
    gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *gpu, np.random.get_state(), hash(random.getstate())]


def stratified(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted indices of `count` examples, with every stratum in proportion."""
    count = min(count, len(strata))
    shuffled = rng.permutation(len(strata))
    grouped = shuffled[np.argsort(strata[shuffled], kind="stable")]
    return np.sort(grouped[(2 * np.arange(count) + 1) * len(strata) // max(2 * count, 1)])
