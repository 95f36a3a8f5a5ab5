"""What runs of one model have shown, for resolving many plans against it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from fsdp_factory._base.errors import PlanError

T = TypeVar("T")


class Memo:
    def __init__(self) -> None:
        self._answers: dict[Hashable, Any] = {}

    def recall(self, question: Hashable, find: Callable[[], T]) -> T:
        """A refusal is an answer too."""
        if question not in self._answers:
            try:
                self._answers[question] = find()
            except PlanError as refusal:
                self._answers[question] = refusal
        if isinstance(answer := self._answers[question], PlanError):
            raise answer
        return answer
