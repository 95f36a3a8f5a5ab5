"""Whether ranks that stopped, or that wait, are still in step."""

from collections.abc import Mapping

from ..devices.absence import named
from .messages import Location, Progress


def disagreement(progress: Mapping[int, Progress]) -> str | None:
    """Why a further step could be wrong, or None if it will be exact."""
    if torn := [rank for rank, own in progress.items() if own.is_in_optimizer_step]:
        return f"{named(torn)} stopped inside optimizer.step(), with only some weights updated"
    for own in progress.values():
        for group, count in own.collectives.items():
            if count is None:
                return "this backend cannot tell whether a collective was left unanswered"
            if any(progress[member].collectives.get(group) != count for member in group[1]):
                return "some ranks began a collective that the others did not"
    seen: dict[object, object] = {}
    for own in progress.values():
        for key, value in own.facts.items():
            if seen.setdefault(key, value) != value:
                return f"the ranks now differ in {key[0]}"
    return None


def wait_in_vain(locations: Mapping[int, Location], parked: set[int]) -> bool:
    """Whether all but the `parked` ranks are in collectives, one of which a parked rank has not begun."""
    busy = [own for rank, own in locations.items() if rank not in parked]
    return all(own.is_in_collective for own in busy) and any(
        (count or 0) > (locations[member].collectives.get(group) or 0)
        for own in busy
        for group, count in own.collectives.items()
        for member in parked.intersection(group[1])
    )
