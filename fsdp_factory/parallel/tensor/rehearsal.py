"""Running the shadow as each rank would run it, to see that every layer gets what it gets in one process."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from ..._compat.torch_internals import put
from ...models.layers import widths
from ...scoped import overridden
from ..placement import chunks
from ..shadow import Shadow, alike
from .attributes import local_attributes
from .regions import Region
from .survey import Survey


class _Departure(Exception):
    pass


def find_fault(shadow: Shadow, survey: Survey, regions: Sequence[Region], ways: int) -> Region | None:
    """The first region that a rank would compute wrongly. Gradients then follow, as `mesh.py` explains."""
    return next(filter(None, (_rehearse(shadow, survey, regions, way, ways) for way in range(ways))), None)


def _rehearse(
    shadow: Shadow, survey: Survey, regions: Sequence[Region], way: int, ways: int
) -> Region | None:
    if not regions:
        return None
    region_of = {name: region for region in regions for name in region.layers}
    expected, suspect = iter(survey.calls), regions[0]

    def on_linear(name: str, inputs: Tensor) -> Tensor:
        nonlocal suspect
        call, region = next(expected), region_of.get(name)
        suspect = region or suspect
        fingerprint = call.shares.sum(-1)
        if region and name == region.row:
            width, _ = widths(shadow.linears[name])
            run = chunks(width, ways)[way]
            is_right = inputs.shape[-1] == len(run)
            is_right = is_right and alike(
                shadow.terms(name, inputs, run.start, width).sum(-1), call.shares[..., way]
            )
        else:
            is_right = not inputs.numel() or alike(shadow.terms(name, inputs).sum(-1), fingerprint)
        if name != call.name or not is_right:
            raise _Departure
        output = shadow.expand(name, fingerprint)
        split = region.columns.get(name) if region else None
        return split.take(output, way, -1) if split else output

    with ExitStack() as stack:
        for region in regions:
            stack.enter_context(_as_on_rank(shadow.model, region, way, ways))
        try:
            shadow.run(on_linear, also_in_eval=way == ways - 1)
        except Exception:  # mostly the model's own complaint about a shape
            return suspect
    return None


@contextmanager
def _as_on_rank(model: nn.Module, region: Region, way: int, ways: int) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, value in list(local_attributes(model, region, way, ways)):
            stack.enter_context(overridden(module, name, value))
        for name, split in region.per_head.items():
            whole = model.get_parameter(name)
            put(model, name, nn.Parameter(split.take(whole.detach(), way, split.dim)))
            stack.callback(put, model, name, whole)
        yield
