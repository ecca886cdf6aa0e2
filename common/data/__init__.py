"""Datasets: public ones by name, and the user's own tables, arrays and images."""

import functools

from common.catalog import Catalog
from common.data.dataset import Dataset, Outline, Split
from common.data.leaf import Leaf
from common.data.own import Arrays, Images
from common.data.public import Cifar10, Cifar100, FashionMnist, Mnist, Mnist5k
from common.data.source import Source
from common.data.table import Table
from common.inputs import stamp

__all__ = ["DATASETS", "Dataset", "Outline", "Source", "Split", "load_dataset", "outline_of"]

DATASETS = Catalog(
    "dataset",
    {
        "mnist5k": Mnist5k,
        "mnist": Mnist,
        "fashion_mnist": FashionMnist,
        "cifar10": Cifar10,
        "cifar100": Cifar100,
        "table": Table,
        "arrays": Arrays,
        "images": Images,
        "leaf": Leaf,
    },
    supplied=frozenset({"regression"}),
)


def outline_of(source: Source) -> Outline:
    """The user's own files must be read for it, as they name the sites."""
    known = None if source.regression or source.positive else source.outline()
    return known or Outline.of(load_dataset(source))


def load_dataset(source: Source) -> Dataset:
    """Loaded once for a whole sweep, and again when one of its files changes."""
    return _load(source, (source.outline(), *map(stamp, source.files())))


@functools.lru_cache(maxsize=2)
def _load(source: Source, stamps: tuple) -> Dataset:
    return source.load()
