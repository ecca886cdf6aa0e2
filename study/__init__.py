"""Many runs, one answer."""

import sys
from pathlib import Path

# A `common` folder of the user's must not hide ours.
_first, _ours = Path(sys.path[0]).resolve(), Path(__file__).resolve().parents[1]
if _first != _ours and (_first / "common").is_dir():
    sys.path.insert(0, str(_ours))

from common.run.saved_model import predict
from study.store.results import load_results

__all__ = ["load_results", "predict"]
