"""Runs the baseline script, extended to the models, batch sizes and graphs that it lacks.

Arguments: the script's path, a batch size, how many neighbours a node hears (0 for all), and then
the script's own. The script must define MODELS, RULES, batches and main.
"""

import importlib.util
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader


def main() -> None:
    path, batch_size, neighbours, *sys.argv[1:] = sys.argv[1:]
    spec = importlib.util.spec_from_file_location("baseline", path)
    assert spec is not None and spec.loader is not None
    script: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)

    from common.learning import (
        models,  # only after torch has loaded, so that no setting of ours reaches it
    )

    def batches(shard: Any) -> Iterator[Any]:
        loader = DataLoader(shard, int(batch_size), shuffle=True, drop_last=True)
        return itertools.chain.from_iterable(itertools.repeat(loader))

    def limited(rule: Any) -> Any:
        return lambda own, others: rule(own, others[: int(neighbours) or None])

    script.batches = batches
    script.MODELS |= {
        "mlp": lambda: models.mlp((1, 28, 28), 10),
        "resnet": lambda: models.resnet((1, 28, 28), 10),
    }
    script.RULES = {name: limited(rule) for name, rule in script.RULES.items()}
    script.RULES["none"] = lambda own, others: own
    script.main()


if __name__ == "__main__":
    main()
