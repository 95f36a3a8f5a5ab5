"""What `auto` has chosen."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fsdp_factory._base import log
from .arguments import Arguments, ParallelArguments
from .files import save_arguments

T = TypeVar("T")


@dataclass(frozen=True)
class AutoLayout:
    """The layout that `auto` chose, and the micro-batches with which it fits. The same on all ranks."""

    micro_batch: int
    """The rows of one, on each data rank."""
    micro_batches: int
    """In a step."""
    reason: str
    arguments: Arguments = field(repr=False)
    """Those of `create`, with nothing left to choose."""

    @property
    def parallel(self) -> ParallelArguments:
        return self.arguments.parallel

    def steps(self, batches: Iterable[T]) -> Iterator[list[T]]:
        """Groups a loader's micro-batches into steps, for `forward_backward`. The last may have fewer."""
        left = iter(batches)
        while step := list(itertools.islice(left, self.micro_batches)):
            yield step

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the arguments as YAML or JSON, from which `from_file` builds the same layout."""
        save_arguments(Path(path).expanduser(), self.arguments)

    def noting_size(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """Warns of a micro-batch that is larger than those that were planned."""
        step = self.parallel.auto
        assert step is not None
        assert step.seq_len is not None
        shape = getattr(batch.get("input_ids"), "shape", ()) if isinstance(batch, Mapping) else ()
        if math.prod(shape) > (rows := self.micro_batch * (1 + step.pairs)) * step.seq_len:
            log.warning_once(
                f"A micro-batch has more tokens than the {rows} x {step.seq_len:,} that auto planned for, "
                f"and may not fit. Pass each step as {self.micro_batches} micro-batch(es) of "
                "engine.auto.micro_batch rows."
            )
        return batch
