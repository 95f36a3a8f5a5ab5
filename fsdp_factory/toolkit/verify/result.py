"""What `verify` found."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Literal

from fsdp_factory._base.log import printable
from fsdp_factory._base.markup import Table, bar, fragment, table, tag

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
        lines = [f"{self.model}: {self._setting()}", *(f"- {note}" for note in self.notes)]
        if self.checks:
            lines += ["", *("{:<24}{:<9}{:<9}{}".format(*row) for row in self._table())]
        text = "\n".join([*lines, "", self._verdict()])
        return "\n".join(map(printable, text.split("\n")))

    def _repr_html_(self) -> str:
        verdict, _, trace = self._verdict().partition("\n")
        bars = [
            bar(
                ("passes" if check.ok else "fails", _decades(check.error), ""),
                limit=_decades(check.tolerance),
            )
            for check in self.checks
        ]
        return fragment(
            tag("h1", self.model),
            tag("p", self._setting(), kind="faint"),
            tag("p", verdict, kind="reason" if self else "reason none"),
            *([tag("pre", trace)] if trace else []),
            *(
                [table(self._table(), heading="error from 1e-9 to 1, in decades", pictures=bars)]
                if bars
                else []
            ),
            *(tag("p", note, kind="faint") for note in self.notes),
        )

    def _setting(self) -> str:
        sizes = (f"{axis} {size}" for axis, size in self.layout.items() if size > 1 or axis == "ranks")
        return f"{self.architecture} with {self.parameters:,} parameters; {', '.join(sizes)}"

    def _table(self) -> Table:
        rows = (
            (c.name, f"{c.error:.1e}", f"{c.tolerance:.0e}", "ok" if c.ok else f"DEPARTS {c.tensor}".rstrip())
            for c in self.checks
        )
        return [("check", "error", "allowed", "result"), *rows]

    def _verdict(self) -> str:
        return {
            "parity": "Parity: the numbers are those of plain transformers in one process.",
            "departs": f"No parity. First to depart: {self.module}. {self.cause}",
            "unclear": f"No verdict. {self.cause}",
            "crashed": f"No parity: it crashed {self.cause}",
            "hangs": f"No parity: it hangs {self.cause}",
        }[self.status]


def _decades(error: float) -> float:
    """From 0 at 1e-9 to 1 at 1, where an error that is no number stands too."""
    return 1 + math.log10(max(error, 1e-9)) / 9 if error < 1 else 1
