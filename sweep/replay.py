"""Router replay on ranks, beside plain transformers whose choices are forced in another way."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

from fsdp_factory import ModelFactory, ParallelEngine, PlanError

LAYOUTS = (
    ({"ep_size": 2, "cp_size": 2, "recompute": True}, {"ep_size": 2, "recompute": True}),
    ({"tp_size": 2, "sequence_parallel": True, "recompute": True}, {"tp_size": 2}, {}),
)
"""Of each, the first that a type takes."""
TOLERANCE = 1e-4
ROWS, LENGTH = 2, 13


def plain_step(model, batch, routes=None):
    """Returns the gradients, and for each `topk` call over all tokens its result and the number of scores.

    `routes` has indices for some of these calls. Their scores are raised out of reach while the call runs.
    """
    calls, topk, masked_fill, unmasked = [], torch.topk, torch.Tensor.masked_fill, {}

    def masking(scores, *args, **kwargs):
        unmasked[result := masked_fill(scores, *args, **kwargs)] = scores
        return result

    def choosing(input, k, *args, **kwargs):
        result = topk(input, k, *args, **kwargs)
        if input.shape[:-1].numel() != batch["input_ids"].numel():
            return result
        if routes and len(calls) in routes:
            wanted = routes[len(calls)].reshape(result.indices.shape)
            ranks = torch.zeros(input.shape).scatter(
                -1, wanted, torch.arange(k, 0.0, -1).expand(wanted.shape)
            )
            indices = topk(ranks, k).indices
            result = type(result)((unmasked.get(input, input).take_along_dim(indices, -1), indices))
        calls.append((result.indices.reshape(-1, k), input.shape[-1]))
        return result

    with (
        mock.patch.object(torch, "topk", choosing),
        mock.patch.multiple(torch.Tensor, topk=choosing, masked_fill=masking),
    ):
        logits = model(input_ids=batch["input_ids"], use_cache=False).logits
    model.zero_grad()
    F.cross_entropy(logits[:, :-1].flatten(0, 1).double(), batch["labels"][:, 1:].flatten()).backward()
    return {name: own.grad for name, own in model.named_parameters() if own.grad is not None}, calls


def with_other_routes(model, batch, recorded):
    """Random routes, and plain gradients under them. The calls to force are those that gave `recorded`."""
    own_gradients, calls = plain_step(model, batch)
    generator, routes, forced = torch.Generator().manual_seed(0), {}, torch.full_like(recorded, -1)
    for layer, chosen in enumerate(recorded.flatten(0, 1).unbind(1)):
        chosen = chosen[:, chosen[0] >= 0].long().sort().values
        later = range(max(routes, default=-1) + 1, len(calls))
        same = [turn for turn in later if calls[turn][0].sort().values.equal(chosen)]
        assert same, f"no call of the plain model chose what was recorded for layer {layer}"
        # A router with one group first scores that by its best experts, and then by the group's number.
        turn = same[1] if len(same) > 1 and same[1] == same[0] + 2 and calls[same[0] + 1][1] == 1 else same[0]
        routes[turn] = (
            torch.rand(len(chosen), calls[turn][1], generator=generator).topk(chosen.shape[1]).indices
        )
        forced[:, :, layer, : chosen.shape[1]] = routes[turn].unflatten(0, recorded.shape[:2])
    return forced, plain_step(model, batch, routes)[0], own_gradients


def _engine(path, choices):
    for parallel in choices:
        with contextlib.suppress(PlanError):
            overrides = {"output_router_logits": False}
            overrides = overrides if "output_router_logits" in (path / "config.json").read_text() else {}
            model_args = {"model_name_or_path": path, "config_overrides": overrides}
            return ParallelEngine.of(
                ModelFactory.create(model_args, parallel | {"param_dtype": "fp32"}).eval()
            )
    raise AssertionError(f"none of {choices} is accepted")


def _own_rows(engine, batch):
    return {name: own.chunk(engine.dp_size)[engine.dp_rank] for name, own in batch.items()}


def _recorded(path, batch):
    try:
        return _engine(path, [{}]).token_logprobs(batch, routed_experts=True).routed_experts
    except PlanError as error:
        return str(error)


def _replayed(path, choices, batch):
    engine = _engine(path, choices)
    batch = _own_rows(engine, batch)
    assert engine.token_logprobs(batch, routed_experts=True).routed_experts.equal(batch["routed_experts"])
    engine.forward_backward([batch], lambda scores, _: -scores.logprobs.sum() / scores.num_tokens)
    return {name: engine.full_tensor(name, grad=True) for name, _ in engine.model.named_parameters()}


def error_of(actual, expected):
    floor = 1e-2 * max(own.abs().max() for own in expected.values())
    zeros = {name: torch.zeros_like(own) for name, own in expected.items() if actual.get(name) is None}
    return max(
        float(((actual | zeros)[name] - own).abs().max() / own.abs().max().clamp(min=floor))
        for name, own in expected.items()
    )


def try_replay(pool, cls, path):
    model = cls.from_pretrained(path, dtype=torch.float32).eval()
    model.config.get_text_config().output_router_logits = False
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(
        vocabulary // 2, vocabulary, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0)
    )
    batch = {"input_ids": ids, "labels": ids}
    if isinstance(recorded := pool.run(_recorded, path, batch)[0], str):
        return {"status": "refused", "cause": recorded}
    forced, expected, unforced = with_other_routes(model, batch, recorded)
    assert error_of(unforced, expected) > 100 * TOLERANCE, "the routes make no difference"
    steps = (pool.run(_replayed, path, choices, batch | {"routed_experts": forced})[0] for choices in LAYOUTS)
    error = max(error_of(step, expected) for step in steps)
    status = "parity" if error <= TOLERANCE else "departs"
    return {
        "status": status,
        "cause": f"a gradient is off by {error:.1e}",
        "error": error,
        "by_kv_cache": False,
    }
