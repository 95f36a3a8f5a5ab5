"""Tier 1: mixers whose tokens meet only in the shared scans and convolution, which we wrap.

The mixer's own forward runs on this rank's tokens. A convolution fetches its halo, the few before them.
A scan trades tokens for heads, or where ranks outnumber heads, passes its state from rank to rank.
A document that shares a prefix starts from the state at its end, or if the scan takes none, scans it again.
"""

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fsdp_factory._base.chain import Forward
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from ..collectives import Group, padded
from ..forward_context import current_context
from .documents import DocumentSegment
from .exchange import NO_TOKEN, TokenExchange
from .scan_calls import CONVOLUTION, FUSED_MIXERS, SCANS, Operands, Scan, ScanCall, bounds_of
from .strategies import CPStrategy

T = TypeVar("T")

_ALIKE = 64
"""Documents that have equally many chunks of this size share a call. The plain scans pad to chunks anyway."""


def files_with_scans(backbone: nn.Module) -> tuple[str, ...]:
    """The Python modules, by name."""
    names = {cls.__module__ for module in backbone.modules() for cls in type(module).__mro__}
    return tuple(
        sorted(n for n in names if any(callable(getattr(sys.modules.get(n), s, None)) for s in SCANS))
    )


@contextmanager
def wrapped_scans(files: Iterable[str]) -> Iterator[None]:
    """Other models of the type share these functions, so the wrappers act only within a split call."""
    with ExitStack() as stack:
        for file in map(sys.modules.__getitem__, files):
            for name in (*SCANS, *FUSED_MIXERS):
                if callable(function := vars(file).get(name)) and not hasattr(function, "is_split"):
                    stack.enter_context(overridden(file, name, _wrapper(SCANS.get(name), function)))
        yield


@functools.cache  # compiled blocks guard on its identity
def _wrapper(scan: Scan | None, function: Forward) -> Forward:
    def split(*args: Any, **kwargs: Any) -> Any:
        if (state := current_context().cp) is None:
            return function(*args, **kwargs)
        return scan and state.scanner.run(ScanCall.of(scan, function, args, kwargs))

    vars(wrapper := torch.compiler.disable(split))["is_split"] = True
    return wrapper


class _ByLength(NamedTuple):
    """Segments as the rows of a few batches, and the way there and back."""

    rows: list[list[DocumentSegment]]
    shapes: list[torch.Size]
    there: TokenExchange
    back: TokenExchange


class _Piece(NamedTuple):
    """A rank's stretch of a document that several ranks hold, or that shares a prefix."""

    rank: int
    number: int
    """Among that rank's pieces."""
    tokens: Tensor
    after: int


class Scanner:
    """Serves one micro-batch."""

    def __init__(self, strategy: CPStrategy) -> None:
        self._strategy, self._group, self._documents = strategy, strategy.group, strategy.documents
        self._made: dict[Hashable, Any] = {}
        self.calls = Counter[str]()

    @phase("scan")
    def run(self, call: ScanCall) -> Any:
        self.calls[call.values] += 1
        operands, segments = call.operands(), self._segments(call.scan)
        if any(len(own) != len(self._strategy.own) for own in operands.values()):
            raise PlanError("its scan does not have one entry for each token")
        values = operands[call.values]
        is_whole = self._group.size == 1 and not self._documents.tree
        if call.scan is CONVOLUTION and not (is_whole and call.takes_bounds(operands)):
            output = self._with_halo(call, values)
        elif self._group.size == 1:
            output = self._by_segment(call, operands, segments, self._strategy.own)
        elif values.shape[1] < self._group.size and call.scan.initial_state:
            output = self._passing_state(call, operands)
        else:
            output = self._by_head(call, operands)
        return call.result(output)

    def _segments(self, scan: Scan) -> list[DocumentSegment]:
        if scan.initial_state or not self._documents.tree:
            return self._documents.segments
        return self._once(
            "whole", lambda: [DocumentSegment(own, NO_TOKEN, False) for own in self._documents.members]
        )

    def _with_halo(self, call: ScanCall, values: Tensor) -> Tensor:
        """One call, in which each stretch of tokens follows its halo. That of a document's start is zeros."""
        reach = (call.given["weight"].shape[-1] - 1) * (call.given.get("dilation") or 1)
        there, back = self._once(("halo", reach), lambda: self._halos(reach))
        return back(call.run({call.values: there(values)[None]})[0].squeeze(0))

    def _halos(self, reach: int) -> tuple[TokenExchange, TokenExchange]:
        members, shards = self._documents.members, self._strategy.shards
        previous = torch.full((len(self._documents) + 1,), NO_TOKEN)
        previous[torch.cat([own[1:] for own in members])] = self._documents.original(
            torch.cat([own[:-1] for own in members])
        )
        bare, wanted = [], []
        for shard in shards:
            opens = F.pad(previous[shard[1:]] != shard[:-1], (1, 0), value=True)
            places = torch.arange(len(shard)) + reach * opens.cumsum(0)
            bare.append(torch.full((int(places[-1]) + 1,), NO_TOKEN).index_put_((places,), shard))
            wanted.append(bare[-1].clone())
            before = shard[opens]
            for distance in range(1, reach + 1):
                wanted[-1][places[opens] - distance] = before = previous[before]
        there = TokenExchange(shards, wanted, len(self._documents), self._group, self._strategy.device)
        return there, self._locally(bare[self._group.rank], self._strategy.own)

    def _by_head(self, call: ScanCall, operands: Operands) -> Tensor:
        strategy, rank = self._strategy, self._group.rank
        heads = strategy.heads_by_rank(operands[call.values].shape[1])
        traded = {name: strategy.to_heads(own, heads) for name, own in operands.items()}
        call = call.for_heads(slice(sum(heads[:rank]), sum(heads[: rank + 1])))
        held = self._once("traded", lambda: torch.cat(strategy.shards))
        return strategy.to_tokens(self._by_segment(call, traded, self._segments(call.scan), held), heads)

    def _by_segment(
        self, call: ScanCall, operands: Operands, segments: Sequence[DocumentSegment], held: Tensor
    ) -> Tensor:
        """`held` says which tokens the operands' rows are. Those of no segment get zeros."""
        scan, lengths, bounds = call.scan, [len(own.tokens) for own in segments], dict[str, Tensor]()
        key = (id(segments), id(held))
        if (
            len(set(lengths)) > 1
            and not any(own.is_continued for own in segments)
            and call.takes_bounds(operands)
        ):
            bounds = self._once((scan.bounds, key), lambda: bounds_of(scan, lengths, self._strategy.device))
        batches = self._once((bool(bounds), key), lambda: self._batches(segments, held, bool(bounds)))
        sizes = [shape.numel() for shape in batches.shapes]
        parts = {name: batches.there(own).split(sizes) for name, own in operands.items()}
        outputs, states = [], dict[int, Tensor]()
        for index, (rows, shape) in enumerate(zip(batches.rows, batches.shapes, strict=True)):
            options: dict[Any, Any] = {**bounds, **({scan.final_state: True} if rows[0].is_continued else {})}
            if rows[0].after != NO_TOKEN:
                options[scan.initial_state] = torch.stack([states[own.after] for own in rows])
            output, final = call.run(
                {n: own[index].unflatten(0, shape) for n, own in parts.items()}, **options
            )
            if rows[0].is_continued:
                states.update(zip((int(own.tokens[-1]) for own in rows), final, strict=True))
            outputs.append(output.flatten(0, 1))
        return batches.back(torch.cat(outputs) if len(outputs) > 1 else outputs[0])

    def _batches(self, segments: Sequence[DocumentSegment], held: Tensor, is_one_row: bool) -> _ByLength:
        """A scan is causal, so padding at a row's end changes nothing before it. It does change the state."""
        if is_one_row:
            segments = [DocumentSegment(torch.cat([own.tokens for own in segments]), NO_TOKEN, False)]
        alike, depths = defaultdict[tuple[int, bool, int], list[DocumentSegment]](list), {NO_TOKEN: 0}
        for own in segments:
            depths[int(own.tokens[-1])] = depths[own.after] + 1
            length = len(own.tokens) if own.is_continued else -(-len(own.tokens) // _ALIKE)
            alike[depths[own.after], own.is_continued, length].append(own)
        rows = [alike[key] for key in sorted(alike)]
        batches = [pad_sequence([own.tokens for own in same], True, NO_TOKEN) for same in rows]
        laid_out = torch.cat([batch.flatten() for batch in batches])
        there = self._locally(held, self._documents.original(laid_out))
        return _ByLength(rows, [batch.shape for batch in batches], there, self._locally(laid_out, held))

    def _passing_state(self, call: ScanCall, operands: Operands) -> Tensor:
        """Each rank scans its own pieces, and all compose the pieces' states in order."""
        whole, pieces, there, back = self._once("pieces", self._pieces)
        values, own = operands[call.values], [piece for piece in pieces if piece.rank == self._group.rank]
        output = self._by_segment(call, operands, whole, self._strategy.own) if whole else 0
        if not pieces:
            return torch.as_tensor(output)
        parts = {name: there(tensor).split([len(p.tokens) for p in own]) for name, tensor in operands.items()}
        scanned = [_widened(call, {name: part[p.number] for name, part in parts.items()}) for p in own]
        heads, width, keys = *values.shape[1:], operands[call.scan.keys].shape[-1]
        # A rank that has no piece, or no use for a state, must still join the all-gather's backward.
        inputs = (tensor for tensor in call.given.values() if getattr(tensor, "requires_grad", False))
        none = values.new_zeros(0, heads, keys, width + keys).float() + sum(t[:0].sum() for t in inputs)
        finals = torch.cat([none, *(final for _, final in scanned)])
        finals = self._group.all_gather(padded(finals, 0, max(p.number for p in pieces) + 1)[None], 0)

        outputs, states = [values[:0] + finals[:0].sum()], {NO_TOKEN: finals.new_zeros(heads, keys, width)}
        for piece in pieces:
            state = states[piece.after]
            if piece.rank == self._group.rank:
                local, reading = scanned[piece.number][0].float().split([width, keys], -1)
                outputs.append(local + torch.einsum("thk,hkv->thv", reading, state))
            local, transition = finals[piece.rank, piece.number].split([width, keys], -1)
            states[int(piece.tokens[-1])] = local + transition @ state
        return output + back(torch.cat(outputs).to(scanned[0][0].dtype if own else values.dtype))

    def _pieces(self) -> tuple[list[DocumentSegment], list[_Piece], TokenExchange, TokenExchange]:
        """This rank's whole documents, all ranks' pieces of the rest, and the ways to and from its own."""
        holders, counts = torch.empty_like(self._documents.tokens), [0] * self._group.size
        for rank, shard in enumerate(self._strategy.shards):
            holders[shard] = rank
        whole, pieces = [], []
        for segment in self._documents.segments:
            runs, after = holders[segment.tokens].unique_consecutive(return_counts=True), segment.after
            ranks, lengths = (own.tolist() for own in runs)
            if len(ranks) == 1 and after == NO_TOKEN and not segment.is_continued:
                whole += [segment] * (ranks[0] == self._group.rank)
                continue
            for rank, tokens in zip(ranks, segment.tokens.split(lengths), strict=True):
                pieces.append(_Piece(rank, counts[rank], tokens, after))
                counts[rank], after = counts[rank] + 1, int(tokens[-1])
        own = torch.cat([holders[:0], *(p.tokens for p in pieces if p.rank == self._group.rank)])
        return whole, pieces, self._locally(self._strategy.own, own), self._locally(own, self._strategy.own)

    def _locally(self, held: Tensor, wanted: Tensor) -> TokenExchange:
        return TokenExchange([held], [wanted], len(self._documents), Group(None), self._strategy.device)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For all the layers."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _widened(call: ScanCall, operands: Operands) -> tuple[Tensor, Tensor]:
    """A piece's output and its final state, [1, heads, keys, values + keys], for any state before it.

    A scan is linear in its values and its initial state together. So further columns, with values of zero and
    the identity for a state, show how each output reads the state that comes in, and what is left of it.
    """
    scan, values = call.scan, operands[call.values]
    (heads, width), keys = values.shape[1:], operands[scan.keys].shape[-1]
    initial = F.pad(torch.eye(keys, device=values.device), (width, 0)).expand(1, heads, -1, -1)
    operands = operands | {call.values: F.pad(values, (0, keys))}
    state = {str(scan.initial_state): (initial if scan.has_keys_first else initial.mT).contiguous()}
    output, final = call.run(
        {n: own[None] for n, own in operands.items()}, **state, **{str(scan.final_state): True}
    )
    return output.squeeze(0), (final if scan.has_keys_first else final.mT).float()
