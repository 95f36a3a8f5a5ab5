"""Finding out, in the dry run, whether a model gives chunk by chunk what it gives at once."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.copies import restored
from fsdp_factory.models.structure import find_blocks
from ..dry_run.proxy import BATCH, LENGTH, OUTPUT, ProxyModel, alike
from ..dry_run.run import DryRun
from ..rng import seeded
from .backbone import depends_on_length, find_backbone, is_rotary
from .documents import POSITIONS
from .kv_cache import GatheringCache, KVCacheCP, run_chunk, sequence_chunks
from .state import Backbone

_TOLERANCE = 1e-4


def check_kv_cache(dry_run: DryRun, why: str) -> Backbone | None:
    """None if it does not. `why` is the reason that it comes to this."""
    config = dry_run.model.config
    if config.is_encoder_decoder:
        return None
    padding = getattr(config.get_text_config(), "pad_token_id", None)
    for how in dict.fromkeys((KVCacheCP(why), KVCacheCP(why, positions_from=padding))):
        with suppress(Exception), restored(dry_run.proxy.model):
            check = _KVCacheCheck(dry_run.proxy)
            updates = {check.compare(batch, how) for batch in _batches(check.proxy, padding)}
            if len(updates) == 1 and all(updates):
                return Backbone(check.name, check.blocks, kv_cache=replace(how, updates=updates.pop()))
    return None


def _batches(proxy: ProxyModel, padding: int | None) -> Iterator[dict[str, Tensor]]:
    tokens, mask = proxy.tokens(), torch.ones(BATCH, LENGTH, dtype=torch.long)
    yield {"input_ids": tokens, "attention_mask": mask.clone()}
    mask[0, :3] = mask[-1, -2:] = 0
    yield {"input_ids": tokens.where(mask == 1, padding or 0), "attention_mask": mask}


class _KVCacheCheck:
    def __init__(self, proxy: ProxyModel) -> None:
        self.proxy, self._expected = proxy, defaultdict[str, list[Tensor]](list)
        blocks, ran = set(find_blocks(proxy.model)), dict[str, None]()
        for name, module in proxy.model.named_modules():
            if name in blocks:
                module.register_forward_pre_hook(lambda *_, name=name: ran.setdefault(name))
            if is_rotary(module):
                chain(module).wrap("dry_run.watch", _with_fixed_scale)
        proxy.run(proxy.linear)
        self.blocks = tuple(ran)
        self.name = find_backbone(proxy.model, self.blocks)

    @torch.no_grad()
    def compare(self, batch: dict[str, Tensor], how: KVCacheCP) -> int:
        """Returns the number of cache updates in a pass, and raises if a layer gets anything else."""
        forward, inputs = self._record(batch)
        written: dict[int, list[Tensor]] = defaultdict(list)

        def gather(tensor: Tensor, dim: int) -> list[Tensor]:
            written[cache.updates].append(tensor.clone())
            return [chunk.clone() for chunk in written[cache.updates]]

        for chunk in sequence_chunks(LENGTH, 3):
            calls = {name: iter(own) for name, own in self._expected.items()}
            compare = functools.partial(self._compare, calls, chunk, batch["attention_mask"].bool())
            cache = GatheringCache(chunk, gather)
            with overridden(self.proxy, "on_linear", compare), seeded(0, torch.device("cpu")):
                outputs = list(tensors_in(run_chunk(forward, inputs, (BATCH, LENGTH), cache, how)))
            if any(BATCH * len(chunk) not in tensor.shape[:2] for tensor in outputs):
                raise PlanError("its backbone returns something other than an entry for each token")
            compare(OUTPUT, outputs[0].view(BATCH, len(chunk), -1))
        return cache.updates

    def _record(self, batch: dict[str, Tensor]) -> tuple[Forward, dict[str, Any]]:
        """Returns the backbone's call."""
        backbone, calls = self.proxy.model.get_submodule(self.name), []
        forward = backbone.forward

        def record(name: str, inputs: Tensor) -> Tensor:
            self._expected[name].append(fingerprint := self.proxy.terms(name, inputs).sum(-1))
            return self.proxy.expand(name, fingerprint)

        def watched(*args: Any, **kwargs: Any) -> Any:
            calls.append(by_name(forward, args, kwargs))
            record(OUTPUT, next(tensors_in(output := forward(*args, **kwargs))))
            return output

        self._expected.clear()
        with overridden(backbone, "forward", watched):
            self.proxy.run(record, inputs=batch)
        (inputs,) = calls
        return forward, inputs

    def _compare(
        self, calls: dict[str, Iterator[Tensor]], chunk: range, is_real: Tensor, name: str, inputs: Tensor
    ) -> Tensor:
        actual, full = self.proxy.terms(name, inputs).sum(-1), next(calls[name])
        if len(full) == BATCH * LENGTH:
            full = full.unflatten(0, (BATCH, LENGTH))
        if len(full) != BATCH or LENGTH not in full.shape[1:]:  # not all the tokens, as an expert's are not
            return self.proxy.expand(name, actual)
        dim = full.shape.index(LENGTH, 1)
        # A layer behind the cache, as in latent attention, gets the earlier chunks too.
        start = chunk.start if actual.numel() * LENGTH == full.numel() * len(chunk) else 0
        expected = full.narrow(dim, start, chunk.stop - start)
        real = is_real[:, start : chunk.stop]
        if not alike(
            actual.view(expected.shape).movedim(dim, 1)[real], expected.movedim(dim, 1)[real], _TOLERANCE
        ):
            raise PlanError(f"{name} gets something else")
        # The earlier run's number, so that rounding does not grow from layer to layer.
        return self.proxy.expand(name, expected.reshape(actual.shape))


def _with_fixed_scale(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamic and long RoPE go by the last position, which shows only in rows longer than the proxy's."""
    inputs = by_name(forward, args, kwargs)
    if POSITIONS in inputs and depends_on_length(forward, inputs):
        raise PlanError("its rotary embedding goes by the length of the row")
    return forward(*args, **kwargs)
