"""A study's folder: its findings and numbers as JSON. The report draws its figures."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from common.cli import display
from common.cli.overrides import as_overrides
from common.files import plain, write_json
from common.store.results import FORMAT, Damaged
from study.rendering.findings import Finding


@dataclass
class Study:
    kind: str
    findings: list[Finding]
    data: dict[str, Any] = field(default_factory=dict)
    """The numbers behind the findings, unrounded."""
    format: int = FORMAT

    def present(self, out: str) -> None:
        """Print the findings, and store them under the runs that they come from."""
        for finding in self.findings:
            finding.show()
        display.say(f"\nNumbers: {self.store(out, self.data['runs'])}")
        display.say(f"Figures: python -m study.report {as_overrides({'out': out})}")

    def store(self, out: str, identity: Any) -> Path:
        """The same study of the same runs replaces itself."""
        digest = hashlib.sha256(json.dumps(plain(identity), sort_keys=True).encode()).hexdigest()
        folder = Path(out).expanduser() / "studies" / f"{self.kind}-{digest[:12]}"
        write_json(folder / f"{self.kind}.json", asdict(self))
        return folder


def read_study(file: Path) -> Study:
    try:
        return pydantic.TypeAdapter(Study).validate_json(file.read_bytes())
    except (OSError, pydantic.ValidationError) as error:
        raise Damaged(f"{file} is damaged ({str(error).splitlines()[0]}).") from error
