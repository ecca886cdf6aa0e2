"""What tells one result from another: its settings, and the code that computes."""

import contextlib
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.catalog import label
from common.files import StorageError, write_atomically
from common.inputs import code_digest, digest_of

# Code that shows, stores or schedules results, and so cannot change one.
_WITHOUT_EFFECT = (
    *("cli/*", "store/*", "errors.py", "files.py", "intervals.py", "main.py"),
    *(
        "run/sweep.py",
        "run/estimate.py",
        "run/processes.py",
        "run/sharing.py",
        "run/saved_model.py",
        "compute/memory.py",
        "aggregators/check.py",
    ),
)


def source_digest(root: Path) -> str:
    files = sorted(
        it for package in ("common", "dl", "fl") for it in (root / package).rglob("*.py")
    )
    sources = [it.read_bytes() for it in files if not any(map(it.match, _WITHOUT_EFFECT))]
    # Parsing them would be a tenth of every start, so the digest is kept as their bytecode is.
    exact = digest_of([sys.version, *(source + b"\0" for source in sources)])
    kept = root / "common" / "__pycache__" / f"source-{exact}.digest"
    with contextlib.suppress(OSError):
        return kept.read_text()
    digest = code_digest(sources)
    with contextlib.suppress(StorageError):
        write_atomically(kept, digest)
    return digest


# At import, so that an edit during a sweep cannot mislabel its results.
SOURCE = source_digest(Path(__file__).parents[2])


def folder_name(settings: Mapping[str, Any]) -> str:
    """The main choices for people, then a hash of all the settings."""
    keys = ("topology", "strategy", "aggregator", "attack", "dataset", "model")
    names = [settings[key]["name"].rpartition(":")[2] for key in keys if key in settings]
    words = [re.sub(r"\W+", "_", name, flags=re.ASCII)[-24:] for name in names]
    digest = digest_of([json.dumps(settings, sort_keys=True, default=label)])
    return "-".join([settings["setting"], *words, f"seed{settings['seed']}", digest[:12]])
