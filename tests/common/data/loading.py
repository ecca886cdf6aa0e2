"""What the tests of the dataset readers share."""

from torch.testing import assert_close

from common.config import Choice
from common.data import DATASETS


def load(name, **options):
    return DATASETS.choose(Choice(name=name, **options))().load()


def assert_same(first, second):
    assert (first.classes, first.sites) == (second.classes, second.sites)
    for split in ("train", "test"):
        assert_close(vars(getattr(first, split)), vars(getattr(second, split)))
