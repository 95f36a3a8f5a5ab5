"""What `verify` found."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Literal

from ..log import printable

Status = Literal["parity", "departs", "unclear", "crashed", "hangs"]

REPORT_VERSION = 1


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    """The largest on any rank, relative to the largest entry of its tensor."""
    tolerance: float
    tensor: str = ""
    """Where that error is."""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass
class Verification:
    """True only with parity."""

    model: str
    architecture: str
    parameters: int
    """Of the model that ran."""
    layout: dict[str, int]
    """The sizes that ran."""
    status: Status = "parity"
    module: str | None = None
    """The first that departs from one process."""
    cause: str = ""
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was changed or left out, so that the rest could be compared."""

    def __bool__(self) -> bool:
        return self.status == "parity"

    def to_json(self) -> str:
        checks = [
            asdict(check) | {"ok": check.ok, "error": check.error if math.isfinite(check.error) else None}
            for check in self.checks
        ]
        return json.dumps({"version": REPORT_VERSION, **asdict(self), "checks": checks}, indent=2)

    def __str__(self) -> str:
        sizes = ", ".join(
            f"{axis} {size}" for axis, size in self.layout.items() if size > 1 or axis == "ranks"
        )
        lines = [f"{self.model}: {self.architecture} with {self.parameters:,} parameters; {sizes}"]
        lines += [f"- {note}" for note in self.notes]
        if self.checks:
            lines += ["", f"{'check':<24}{'error':<9}{'allowed':<9}result"]
        for check in self.checks:
            verdict = "ok" if check.ok else f"DEPARTS {check.tensor}".rstrip()
            lines.append(f"{check.name:<24}{check.error:<9.1e}{check.tolerance:<9.0e}{verdict}")
        verdicts = {
            "parity": "Parity: the numbers are those of plain transformers in one process.",
            "departs": f"No parity. First to depart: {self.module}. {self.cause}",
            "unclear": f"No verdict. {self.cause}",
            "crashed": f"No parity: it crashed {self.cause}",
            "hangs": f"No parity: it hangs {self.cause}",
        }
        text = "\n".join([*lines, "", verdicts[self.status]])
        return "\n".join(map(printable, text.split("\n")))
