"""A study's numbers, and their JSON file. Its findings are made from them when asked for."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from common.cli import display
from common.cli.overrides import as_overrides
from common.errors import InputError
from common.files import plain, write_json
from common.store.results import Damaged
from study.rendering import audit, comparison, published, reproduction, tuning, worst_case
from study.rendering.findings import Finding

FORMAT = 2
_FINDINGS: dict[str, Callable[[dict[str, Any]], list[Finding]]] = {
    "audit": audit.findings,
    "compare": comparison.findings,
    "published": published.findings,
    "reproduce": reproduction.findings,
    "stress": worst_case.findings,
    "tune": tuning.findings,
}


@dataclass
class Study:
    kind: str
    data: dict[str, Any]
    """Unrounded."""

    @cached_property
    def findings(self) -> list[Finding]:
        return _FINDINGS[self.kind](self.data)

    def present(self, out: str) -> None:
        """Store the numbers under the runs that they come from, and print the findings."""
        folder = self.store(out, self.data["runs"])
        for finding in self.findings:
            finding.show()
        display.say(f"\nNumbers: {folder}")
        display.say(f"Figures: python -m study.report {as_overrides({'out': out})}")

    def store(self, out: str, identity: Any) -> Path:
        """The same study of the same runs replaces itself."""
        digest = hashlib.sha256(json.dumps(plain(identity), sort_keys=True).encode()).hexdigest()
        folder = Path(out).expanduser() / "studies" / f"{self.kind}-{digest[:12]}"
        content = {"format": FORMAT, "kind": self.kind, "data": self.data}
        write_json(folder / f"{self.kind}.json", content)
        return folder


def read_study(file: Path) -> Study:
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(f"{file} was written by a newer fldl-bench. Upgrade to read it.")
        study = Study(stored["kind"], stored["data"])
        # Made now, so that a damaged study is left out, and does not stop a report.
        study.findings = _of_format_1(stored) if stored["format"] == 1 else study.findings
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise Damaged(f"{file} is damaged ({cause}).") from error
    return study


def _of_format_1(stored: dict[str, Any]) -> list[Finding]:
    """It holds the findings themselves, with a margin for each point of a curve."""
    for panel in (panel for finding in stored["findings"] for panel in finding["panels"]):
        for series in panel["series"]:
            mean, margin = np.array([series["mean"], series.pop("margin")], float)
            least, most = (0, 1) if panel["percent"] else (0, np.inf)
            series["low"], series["high"] = np.clip(
                [mean - margin, mean + margin], least, most
            ).tolist()
    return pydantic.TypeAdapter(list[Finding]).validate_python(stored["findings"])
