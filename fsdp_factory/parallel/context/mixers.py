"""Tier 0: any other module that mixes tokens runs as it is, on whole documents, each on one rank.

Its arguments that have an entry for each token are gathered. The others, such as masks, biases and distances,
must be those of the document alone. The backbone's own forward makes them, with stand-ins for its blocks.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import Forward
from fsdp_factory._base.compat.torch_autograd import called_as, without_users_hooks
from fsdp_factory._base.compat.torch_internals import map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime.transfer import to_device
from ..forward_context import current_context, updated_context
from .documents import POSITIONS
from .exchange import NO_TOKEN, TokenExchange
from .strategies import CPStrategy

if TYPE_CHECKING:
    from .state import CPState

Arguments = dict[Any, Any]
"""Of a call, by position or by keyword."""
Path = tuple[Any, ...]


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}


class Mixer(NamedTuple):
    """Where its arguments come from, as a dry run has seen it."""

    block: str
    gathered: frozenset[Any]
    passed_on: Mapping[Any, Path]
    """For each that its block got from the backbone, the place among the block's arguments."""

    @classmethod
    def of(cls, block: str, own: Arguments, blocks: Arguments, shape: tuple[int, int]) -> "Mixer":
        places = {id(value): (key,) for key, value in blocks.items()} | {
            id(inner): (key, subkey)
            for key, value in blocks.items()
            if isinstance(value, dict)
            for subkey, inner in value.items()
        }
        gathered, passed_on = set(), {}
        for key, value in own.items():
            tensors = list(tensors_in(value))
            is_by_token = bool(tensors) and all(tensor.shape[:2] == shape for tensor in tensors)
            is_hidden = is_by_token and all(t.is_floating_point() and t.ndim > 2 for t in tensors)
            if id(value) in places and not (is_hidden or isinstance(value, int | float | str | None)):
                passed_on[key] = places[id(value)]
            elif is_by_token:
                gathered.add(key)
        return cls(block, frozenset(gathered), passed_on)


@dataclass(frozen=True)
class Mixers:
    modules: Mapping[str, Mixer]
    outputs: Mapping[str, int | None]
    """For each block, the length of the tuple that it returns, or None for a tensor."""
    embedding: str | None
    prologue: frozenset[str]
    """The backbone's other modules that run before its last block, and so once more for each length."""


class ByBatch:
    """A mixer's further output, such as its chosen keys, until another mixer takes it."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


class _Seen(Exception):
    """All that the mixers' blocks are given."""


class WholeDocuments:
    """Serves one micro-batch. A rank's documents of one length are the rows of one batch."""

    def __init__(self, strategy: CPStrategy, is_everywhere: bool) -> None:
        """`is_everywhere` has each rank run all documents, as hooks inside a mixer need."""
        documents, group = strategy.documents, strategy.group
        members = [own for own in documents.members if not documents.is_packed or documents.is_real[own[0]]]
        assigned = [members] * group.size if is_everywhere else _assigned(members, group.size)
        # A rank that has none runs one token, so that all ranks have gradients for the same weights.
        spare = [documents.is_real.byte().argmax(keepdim=True)]
        batches = [_by_length(own or spare) for own in assigned]
        wanted = [torch.cat([batch.flatten() for batch in own]) for own in batches]
        held = [own if has else torch.tensor([NO_TOKEN]) for own, has in zip(wanted, assigned, strict=True)]
        self._strategy, self._batches, self.is_everywhere = strategy, batches[group.rank], is_everywhere
        wanted = list(map(documents.original, wanted))
        self._there = TokenExchange(strategy.shards, wanted, len(documents), group, strategy.device)
        self._back = TokenExchange(held, strategy.shards, len(documents), group, strategy.device)
        self._given: list[dict[tuple[str, Path], Any]] = []
        """For each batch, what the mixers' blocks pass on to them."""

    def prepare(
        self, state: "CPState", model: nn.Module, forward: Forward, inputs: Mapping[str, Any]
    ) -> None:
        """From the backbone's forward, and its inputs for full rows."""
        mixers = state.backbone.mixers
        assert mixers is not None
        needed = defaultdict[str, set[Path]](set)
        for mixer in mixers.modules.values():
            needed[mixer.block].update(mixer.passed_on.values())
        waiting = set[str]()

        def as_block(name: str, /, *args: Any, **kwargs: Any) -> Any:
            arguments = arguments_of(args, kwargs)
            for path in needed[name] if name in waiting else ():
                with suppress(KeyError):  # such as position_ids, if the caller gave none
                    self._given[-1][name, path] = functools.reduce(dict.__getitem__, path, arguments)
            waiting.discard(name)
            if not waiting:
                raise _Seen
            hidden, count = next(tensors_in(arguments)), mixers.outputs[name]
            return hidden if count is None else (hidden, *[None] * (count - 1))

        with ExitStack() as stack:
            stack.enter_context(_as_in_one_process(state, hooked=frozenset()))
            for name in mixers.outputs:
                stack.enter_context(called_as(model.get_submodule(name), functools.partial(as_block, name)))
            for name in mixers.prologue:
                stack.enter_context(without_users_hooks(model.get_submodule(name)))
            if mixers.embedding:
                embedding: Any = model.get_submodule(mixers.embedding)
                zeros = functools.partial(_zeros, embedding.weight.shape[-1], state.dtype)
                stack.enter_context(called_as(embedding, zeros))
            for batch in self._batches:
                self._given.append({})
                waiting.update(name for name, paths in needed.items() if paths)
                if waiting:
                    with suppress(_Seen):
                        forward(**self._inputs_of(batch, inputs))

    def passed_on(self) -> dict[object, object]:
        """The mixers may leave keys and values in these, for later ones."""
        return {(index, key): own for index, given in enumerate(self._given) for key, own in given.items()}

    def _inputs_of(self, batch: Tensor, inputs: Mapping[str, Any]) -> dict[str, Any]:
        shape, index, own = self._strategy.documents.shape, to_device(batch, self._strategy.device), {}
        for name, value in inputs.items():
            if name == "attention_mask" and value is not None and getattr(value, "shape", None) != shape:
                raise PlanError("its attention mask is made outside its backbone")
            if name == POSITIONS and value is not None:
                own[name] = value.expand(*value.shape[:-2], *shape).flatten(-2)[..., index]
            elif isinstance(value, Tensor) and value.shape[:2] == shape:
                if value.is_floating_point() and value.ndim > 2:
                    own[name] = value.new_zeros(*batch.shape, *value.shape[2:])
                else:
                    own[name] = value.flatten(0, 1)[index]
            elif next(tensors_in(value), None) is None:
                own[name] = value
        return own

    def run(
        self, state: "CPState", mixer: Mixer, forward: Forward, arguments: Arguments
    ) -> tuple[Tensor, Any]:
        """The first output, with a row for each token of this rank's documents, and the further ones."""
        gathered = {key: value for key, value in arguments.items() if key in mixer.gathered}
        parts = {tensor: self._gathered(tensor) for tensor in dict.fromkeys(tensors_in(gathered))}
        outputs = []
        with _as_in_one_process(state):
            for index, given in enumerate(self._given):
                own = arguments | map_tensors(lambda t, index=index: parts[t][index], gathered)  # type: ignore[misc]
                own |= {
                    key: given.get((mixer.block, path)) for key, path in mixer.passed_on.items() if key in own
                }
                own |= {key: v.values[index] for key, v in arguments.items() if isinstance(v, ByBatch)}
                args = [own.pop(key) for key in arguments if isinstance(key, int)]
                outputs.append(forward(*args, **own))
        if isinstance(outputs[0], Tensor):
            return self._joined(outputs), None
        first, *others = zip(*outputs, strict=True)
        further = (own[0] if isinstance(own[0], nn.Parameter | None) else ByBatch(own) for own in others)
        return self._joined(first), (list if isinstance(outputs[0], list) else tuple)(further)

    def returned(self, rows: Tensor) -> Tensor:
        """Padding between packed documents gets zeros."""
        return self._back(rows)[None]

    def _gathered(self, tensor: Tensor) -> list[Tensor]:
        if tensor.shape[:2] != (1, len(self._strategy.own)):
            raise PlanError("a layer that mixes tokens is called on a part of them")
        parts = self._there(tensor.squeeze(0)).split([batch.numel() for batch in self._batches])
        # Copies, since a mixer may write to its input.
        return [part.unflatten(0, b.shape).clone() for part, b in zip(parts, self._batches, strict=True)]

    def _joined(self, outputs: Sequence[Tensor]) -> Tensor:
        if any(own.shape[:2] != batch.shape for own, batch in zip(outputs, self._batches, strict=True)):
            raise PlanError("it does not return an entry for each token")
        return torch.cat([own.flatten(0, 1) for own in outputs])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_whole_documents(
    mixer: Mixer, recompute: Forward | None, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """With `recompute`, a rank keeps its own input for backward, and nothing of the whole documents."""
    if (state := current_context().cp) is None or (whole := state.whole) is None:
        return forward(*args, **kwargs)
    run = functools.partial(whole.run, state, mixer, forward, arguments_of(args, kwargs))
    is_recomputed = state.sharding.group.size > 1 and not whole.is_everywhere
    rows, others = recompute(run) if recompute and is_recomputed else run()
    return whole.returned(rows) if others is None else type(others)((whole.returned(rows), *others))


@contextmanager
def _as_in_one_process(state: "CPState", **changes: Any) -> Iterator[None]:
    with updated_context(cp=None, sp=None, **changes), state.suspended():
        yield


def _zeros(width: int, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    return tokens.new_zeros(*tokens.shape, width, dtype=dtype)


def _assigned(documents: Sequence[Tensor], ranks: int) -> list[list[Tensor]]:
    """Longest first, to the rank with the fewest tokens. Rank 0, which is planned for, has the longest."""
    loads, assigned = [0] * ranks, [list[Tensor]() for _ in range(ranks)]
    for document in sorted(documents, key=len, reverse=True):
        assigned[rank := loads.index(min(loads))].append(document)
        loads[rank] += len(document)
    return assigned


def _by_length(documents: Sequence[Tensor]) -> list[Tensor]:
    alike = defaultdict[int, list[Tensor]](list)
    for own in documents:
        alike[len(own)].append(own)
    return [torch.stack(alike[length]) for length in sorted(alike)]
