"""A part's file: a JSON list with one row for each case. It needs no torch, for the driver's sake."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
NOT_RUN = "not run"


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[Row]:
        return json.loads(self._path.read_text())

    def write(self, rows: list[Row]) -> None:
        """A kill leaves the old rows or the new."""
        (new := self._path.with_suffix(".new")).write_text(json.dumps(rows, indent=2))
        new.replace(self._path)
