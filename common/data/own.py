"""The user's arrays and image folders."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from common.compute.memory import require_memory
from common.config import Count, Name
from common.data.delimited import existing_file, folded, spellings
from common.data.labels import coded
from common.data.source import Examples, Source
from common.errors import InputError, listing

_IMAGE_TYPES = {"bmp", "gif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"}
_HIDDEN = (".", "__")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}


@dataclass(kw_only=True, frozen=True)
class OwnSource(Source):
    path: Any
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share to hold out when the data brings no test set."""

    def files(self) -> list[Path]:
        return [existing_file(self.path, "dataset.path")]

    def require_memory(self, needed: float) -> None:
        require_memory(
            needed, torch.device("cpu"), f"Reading {self.path}", "Use fewer or smaller examples."
        )


@dataclass(kw_only=True, frozen=True)
class Arrays(OwnSource):
    """An npz file with x and y, or x_train, y_train, x_test and y_test; site is optional."""

    path: Name

    def read(self) -> Examples:
        (file,) = self.files()
        refuse_leaf(file)
        try:
            with zipfile.ZipFile(file) as archive:
                size = sum(member.file_size for member in archive.infolist())
            self.require_memory(8 * size)
            with np.load(file, allow_pickle=False) as stored:
                arrays = {folded(name): stored[name] for name in stored}
        except InputError:
            raise
        except (zipfile.BadZipFile, ValueError) as error:
            raise InputError(
                f"{file} is not an npz file of plain arrays ({error}). Write it with numpy.savez."
            ) from None

        inputs, labels, sites = self._part(arrays, "_train" if "x_train" in arrays else "")
        if "x_test" not in arrays and "y_test" not in arrays:
            return Examples(channels_first(inputs), labels, None, sites)
        test_inputs, test_labels, test_sites = self._part(arrays, "_test")
        if _form(inputs, sites) != _form(test_inputs, test_sites):
            raise InputError(
                f"{file}: the test arrays must match the training ones in shape, type and sites."
            )
        is_test = np.repeat([False, True], [len(labels), len(test_labels)])
        if sites is not None and test_sites is not None:
            sites = np.append(sites, test_sites)
        inputs = channels_first(np.concatenate([inputs, test_inputs]))
        return Examples(inputs, np.append(labels, test_labels), is_test, sites)

    def _part(
        self, arrays: dict[str, np.ndarray], suffix: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        x, y = f"x{suffix}", f"y{suffix}"
        if x not in arrays or y not in arrays:
            raise InputError(
                f"{self.path} needs arrays named {x} and {y}. It has: {listing(arrays)}."
            )
        inputs, labels, sites = arrays[x], arrays[y], arrays.get(f"site{suffix}")
        if inputs.ndim == 0 or inputs.dtype.kind not in "biuf" or np.isinf(inputs).any():
            raise InputError(
                f"{self.path}: {x} must hold finite numbers, with NaN for a missing one."
            )
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(1)
        if any(array.shape != inputs.shape[:1] for array in (labels, sites) if array is not None):
            raise InputError(
                f"{self.path}: {y} and site{suffix} need one entry for each of the "
                f"{len(inputs)} rows of {x}."
            )
        for key, values in ((y, labels), (f"site{suffix}", sites)):
            if values is not None and values.dtype.kind == "f" and not np.isfinite(values).all():
                raise InputError(
                    f"{self.path}: {key} must hold numbers or text, with none missing."
                )
        if sites is not None:
            names, codes = coded(sites.astype(str) if sites.dtype.kind == "S" else sites)
            sites = np.array(names)[codes]
        labels = labels.astype(str) if labels.dtype.kind == "S" else labels
        return inputs[:, None] if inputs.ndim == 1 else inputs, labels, sites


def files_under(root: Path) -> Iterator[Path]:
    """Also in linked folders, but for hidden ones and links that lead back up."""
    for folder, inner, names in os.walk(root, followlinks=True):
        here = Path(folder).resolve()
        inner[:] = [
            name
            for name in inner
            if not name.startswith(_HIDDEN) and not here.is_relative_to((here / name).resolve())
        ]
        yield from (Path(folder, name) for name in names if not name.startswith(_HIDDEN))


def refuse_leaf(file: Path) -> None:
    if file.suffix.lower() == ".json":
        raise InputError(f"{file} is JSON. If it is in LEAF's format, set dataset=leaf.")


def _form(inputs: np.ndarray, sites: np.ndarray | None) -> tuple:
    return inputs.shape[1:], inputs.dtype == np.uint8, sites is None


def channels_first(inputs: np.ndarray) -> np.ndarray:
    if inputs.ndim == 3 and inputs.dtype == np.uint8:
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        return np.ascontiguousarray(inputs.transpose(0, 3, 1, 2))
    return inputs


@dataclass(kw_only=True, frozen=True)
class Images(OwnSource):
    """A folder per class, optionally inside a folder per site, and inside train and test."""

    path: Name
    size: Count | None = None
    """Resize to a square of this many pixels."""

    def files(self) -> list[Path]:
        root = Path(self.path).expanduser()
        files = sorted(
            file
            for file in files_under(root)
            if file.suffix[1:].lower() in _IMAGE_TYPES and file.parent != root
        )
        if not files:
            raise InputError(
                f"dataset.path={self.path} holds no images in a folder per "
                "class, such as cats/1.png."
            )
        return files

    def read(self) -> Examples:
        places = {file: self._place(file) for file in self.files()}
        splits = {split for split, _ in places.values()}
        test = "test" if "test" in splits else "validation"
        kept = {file: place for file, place in places.items() if place[0] in ("train", test)}
        notes = ["The validation folder is not used."] if len(kept) < len(places) else []
        depths = {len(folders): file for file, (_, folders) in kept.items()}
        if set(depths) not in ({1}, {2}):
            raise InputError(
                "Images must all be in class/ or all in site/class/ folders, "
                f"but these are not: {listing(depths.values())}."
            )
        usual = spellings(name for _, folders in kept.values() for name in folders)
        names = np.array([[usual[name] for name in folders] for _, folders in kept.values()])
        is_test = np.array([split == test for split, _ in kept.values()])
        sites = names[:, 0] if names.shape[1] == 2 else None
        return Examples(
            self.pixels(list(kept)), names[:, -1], is_test if is_test.any() else None, sites, notes
        )

    def _place(self, file: Path) -> tuple[str, list[str]]:
        """Its split, and the other folders that it is in."""
        folders = file.parent.relative_to(Path(self.path).expanduser()).parts
        *outer, label = map(str.strip, folders)
        split = next((SPLITS[folded(name)] for name in outer if folded(name) in SPLITS), "train")
        return split, [name for name in outer if folded(name) not in SPLITS] + [label]

    def pixels(self, files: list[Path]) -> np.ndarray:
        from PIL import Image, ImageOps

        images: list[np.ndarray] = []
        for file in files:
            try:
                with Image.open(file) as stored:
                    image = ImageOps.exif_transpose(stored)
                    mode = {"1": "L", "L": "L", "LA": "L"}.get(image.mode, "RGB")
                    image = image.convert("F" if image.mode[0] in "IF" else mode)  # keeps 16 bits
            except (OSError, Image.DecompressionBombError) as error:
                raise InputError(
                    f"{file} cannot be read as an image ({error}). Remove it."
                ) from None
            if self.size:
                image = image.resize((self.size, self.size))
            pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
            if not images:
                self.require_memory(8 * len(files) * pixels.nbytes)
            elif pixels.shape[1:] != images[0].shape[1:]:
                raise InputError(
                    f"{file} and {files[0]} differ in size. Set dataset.size=32, "
                    "say, to resize all."
                )
            elif pixels.dtype != images[0].dtype:
                raise InputError(f"{file} and {files[0]} differ in bit depth. Save all alike.")
            images.append(pixels)
        return np.stack(np.broadcast_arrays(*images))  # grey images join colour ones
