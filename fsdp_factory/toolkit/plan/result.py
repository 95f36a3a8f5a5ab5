"""What `plan` returns."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.markup import document, fragment
from fsdp_factory.config.arguments import Arguments, ParallelArguments
from fsdp_factory.config.files import save_arguments

from . import report
from .estimates import Details, Estimate, Findings

JSON_VERSION = 1


@dataclass(frozen=True)
class Plan(Findings):
    """Print it for tables. A notebook shows it as a page."""

    _arguments: Arguments = field(repr=False)
    _details: Callable[[Estimate], Details] = field(repr=False)

    @property
    def best(self) -> ParallelArguments:
        """The fastest layout that fits, for `ModelFactory.create`. Raises `PlanError` if none does."""
        if not self.layouts[0].fits:
            raise PlanError(self.reason)
        return self.layouts[0].parallel

    def details(self, layout: Estimate | None = None) -> Details:
        """Which pattern hits which module, and each parameter's placement. Default: the first layout's."""
        return self._details(layout or self.layouts[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the arguments, with the best layout, for `ModelFactory.from_file`."""
        save_arguments(Path(path).expanduser(), self._arguments._replace(parallel=self.best))

    def to_json(self) -> str:
        details = self.details()
        summary = {
            "version": JSON_VERSION,
            "model": self.model,
            "parameters": self.parameters,
            "world_size": self.world_size,
            "memory": self.memory,
            "device": self.hardware.name,
            "devices_per_node": self.hardware.devices_per_node,
            "reason": self.reason,
            "smallest_cluster": self.smallest_cluster,
            "notes": self.notes,
            "matches": [match._asdict() for match in details.matches],
            "placements": [place._asdict() for place in details.placements],
            "layouts": self.layouts,
        }
        return json.dumps(summary, default=Estimate.as_dict)

    def to_html(self) -> str:
        return document(f"Plan for {self.model}", *report.content(self, self.details()))

    def _repr_html_(self) -> str:
        return fragment(*report.content(self, self.details()))

    def __str__(self) -> str:
        return report.describe(self, self.details())
