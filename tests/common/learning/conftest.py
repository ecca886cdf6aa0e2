import numpy as np
import pytest


@pytest.fixture
def tokens(tmp_path):
    """Six word numbers an example, and the class of the first. Word 0 is rare filler."""
    numbers = np.random.default_rng(0).integers(1, 20, (600, 6))
    numbers[::50, -1] = 0
    np.savez(tmp_path / "words.npz", x=numbers, y=numbers[:, 0] % 2)
    return {"dataset__path": str(tmp_path / "words.npz")}
