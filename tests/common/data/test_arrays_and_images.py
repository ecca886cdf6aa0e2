import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from common.errors import InputError
from tests.common.data.loading import assert_same, load


def test_images_and_arrays_agree(tmp_path):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (40, 6, 6, 3), np.uint8)
    labels = np.tile(np.repeat(["cat", "dog"], 10), 2)
    sites = np.repeat(["a", "b"], 20)
    for number, (image, label, site) in enumerate(zip(pixels, labels, sites, strict=True)):
        (tmp_path / site / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / site / label / f"{number:02}.PNG")
    (tmp_path / "a" / "cat" / "._00.png").write_text("macOS litter")
    np.savez(tmp_path / "data.npz", X=pixels, y=labels, site=sites)
    images = load("images", path=str(tmp_path))
    assert_same(images, load("arrays", path=str(tmp_path / "data.npz")))
    assert (images.shape, images.sites, len(images.test)) == ((3, 6, 6), ("a", "b"), 8)

    Image.new("L", (9, 9)).save(tmp_path / "a" / "cat" / "odd.png")
    with pytest.raises(InputError, match="differ in size"):
        load("images", path=str(tmp_path))
    assert load("images", path=str(tmp_path), size=8).shape == (3, 8, 8)


def test_train_and_test_folders_are_not_sites(tmp_path):
    for split, label, number in np.ndindex(2, 2, 3):
        (folder := tmp_path / ("Train", "test")[split] / str(label)).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (6, 6), 255 * split).save(folder / f"{number}.png")
    data = load("images", path=str(tmp_path), mean=0.5, std=0.5)
    assert data.sites == ()
    assert_close(
        (data.train.inputs, data.test.inputs), (-torch.ones(6, 1, 6, 6), torch.ones(6, 1, 6, 6))
    )


def test_arrays_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([{}]), y=[0])
    with pytest.raises(InputError, match="plain arrays"):
        load("arrays", path=str(tmp_path / "data.npz"))


def test_a_linked_class_folder_counts_and_a_loop_of_links_ends(tmp_path):
    for folder in ("set/cats", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        for number in range(5):
            Image.new("L", (8, 8), number).save(tmp_path / folder / f"{number}.png")
    (tmp_path / "set" / "dogs").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set" / "cats" / "up").symlink_to(tmp_path / "set")
    data = load("images", path=str(tmp_path / "set"))
    assert data.classes == ("cats", "dogs") and len(data.train) + len(data.test) == 10
