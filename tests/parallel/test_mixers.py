"""Which tier a layer gets, how kernels are called, and what is refused."""

import functools
import sys
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.context.exchange import NO_TOKEN, TokenExchange
from ..support import zoo
from ..support.packed import documents_of, packed_batches, reference_by_document
from ..support.parity import assert_parity, create, finish_step, lean_step, reference_step, text_batches
from ..test_compile import compiled

RING = {"cp_size": 2, "cp_type": "ring"}


def _exchanged(held, wanted):
    group = Group(torch.distributed.group.WORLD)
    rows = (held[group.rank][:, None] + 1.0).requires_grad_()
    (result := TokenExchange(held, wanted, 6, group, rows.device)(rows)).sum().backward()
    return result.flatten().tolist(), rows.grad.flatten().tolist()


def test_a_token_may_be_wanted_often_or_held_by_nobody(ranks):
    held = [torch.tensor([4, 0]), torch.tensor([1]), torch.tensor([3, 2])]
    wanted = [torch.tensor([2, 1, 2, 0]), torch.tensor([NO_TOKEN, 5]), torch.tensor([0, 4, 2])]
    assert ranks(3).run(_exchanged, held, wanted) == [
        ([3, 2, 3, 1], [1, 2]),
        ([0, 0], [1]),
        ([1, 5, 3], [0, 3]),
    ]


def _summary(path, parallel):
    return repr(ParallelEngine.of(create(path, parallel, pack=True)))


@pytest.mark.parametrize(
    ("family", "parallel", "line"),
    [
        ("qwen3_next", RING, "Qwen3NextGatedDeltaNet: tier 1, tokens are traded for heads, 1/2 of"),
        ("kimi_linear", RING, "KimiLinearDeltaAttention: tier 1"),
        ("mamba2", RING, "Mamba2Mixer: tier 1"),
        ("mamba", RING, "MambaMixer: tier 1"),
        ("lfm2", {}, "Lfm2ShortConv: tier 1, scans stop at bounds"),
        ("deepseek_v4", RING, "DeepseekV4Attention: tier 0, one rank runs each document whole"),
        ("bloom", RING, "BloomAttention of packed rows: tier 0"),
    ],
)
def test_the_summary_names_the_tier(ranks, checkpoint, family, parallel, line):
    assert line in str(ranks(2).run(_summary, checkpoint(family), parallel)[0])


def _as_a_kernel(plain, dim, calls):
    """Takes documents' bounds, with the checks of fla, mamba-ssm and causal-conv1d, and their names."""

    def kernel(first, *args, cu_seqlens=None, cu_seqlens_cpu=None, seq_idx=None, **options):
        calls.append(cu_seqlens is not None or seq_idx is not None)
        ends = [0, first.shape[dim]]
        if cu_seqlens is not None:
            assert (len(first), cu_seqlens.dtype) == (1, torch.long)
            ends = cu_seqlens_cpu.tolist()
        if seq_idx is not None:
            assert (seq_idx.shape, seq_idx.dtype) == ((1, first.shape[dim]), torch.int32)
            assert dim == 1 or first.stride(1) == 1
            ends = [0, *seq_idx[0].unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]

        def cut(own, start, stop):
            return own.narrow(dim, start, stop - start) if getattr(own, "ndim", 0) > 2 else own

        outputs = [
            plain(
                *(cut(own, *span) for own in (first, *args)), **{k: cut(v, *span) for k, v in options.items()}
            )
            for span in zip(ends, ends[1:])  # noqa: B905, RUF007
        ]
        is_pair = isinstance(outputs[0], tuple)
        output = torch.cat([own[0] if is_pair else own for own in outputs], dim)
        return (output, None) if is_pair else output

    return kernel


def _passing_over_bounds(plain, dim, calls):
    def kernel(*args, cu_seqlens=None, cu_seqlens_cpu=None, seq_idx=None, **options):
        calls.append(cu_seqlens is not None or seq_idx is not None)
        return plain(*args, **options)

    return kernel


def _fused(*_, **__):
    raise AssertionError("a fused mixer would skip the split")


def _with_kernel(path, parallel, name, make, batches):
    engine, calls = ParallelEngine.of(create(path, parallel, pack=True)), []
    file = sys.modules[type(zoo.plain(path)).__module__]
    kernel = make(getattr(file, name), 2 if "conv" in name else 1, calls)
    with mock.patch.dict(vars(file), {name: kernel, "mamba2_split_conv1d_scan_combined": _fused}):
        engine.forward_backward(batches[engine.dp_rank])
        engine.model.zero_grad()
        calls.clear()
        return finish_step(engine, engine.forward_backward(batches[engine.dp_rank])), calls


@pytest.mark.parametrize("make", [_as_a_kernel, _passing_over_bounds])
@pytest.mark.parametrize(
    ("family", "name", "parallel", "layers"),
    [
        ("qwen3_next", "torch_chunk_gated_delta_rule", RING, 1),
        ("mamba2", "mamba2_chunk_scan", RING, 2),
        ("mamba2", "causal_conv1d_fn", {}, 2),
    ],
)
def test_a_kernel_gets_bounds_in_one_call_if_it_keeps_them(
    ranks, checkpoint, family, name, parallel, layers, make
):
    path, batches = checkpoint(family), packed_batches(1 if parallel else 2, 1)
    steps, calls = zip(*ranks(2).run(_with_kernel, path, parallel, name, make, batches), strict=True)
    assert calls[0] == [make is _as_a_kernel] * layers
    assert_parity(steps, reference_by_document(zoo.plain(path), batches))


def _with_a_replaced_mixer(path, batch):
    model = create(path, pack=True)
    with mock.patch.object(type(model.backbone.layers[0].mixer), "forward", lambda _, hidden, **__: hidden):
        model(**batch)


def _with_its_own_checkpointing(path, batch):
    model = create(path, pack=True)
    block = model.backbone.layers[0]
    block.forward = functools.partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)
    model(**batch).loss.backward()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (_with_a_replaced_mixer, "has run without the functions"),
        (_with_its_own_checkpointing, "use recompute=True"),
    ],
)
def test_a_mixer_that_would_escape_the_split_is_refused(ranks, checkpoint, step, cause):
    assert cause in ranks(1).refusals(PlanError, step, checkpoint("mamba2"), packed_batches(1)[0][0])[0]


def test_a_unit_inside_a_mixer_that_runs_whole_documents_is_refused(ranks, checkpoint):
    parallel = {"fsdp_modules": ["transformer.h.{*}.self_attention.dense"]}
    for message in ranks(2).refusals(PlanError, lean_step, checkpoint("bloom"), packed_batches(2), parallel):
        assert "self_attention.dense runs once for each length" in message


def _logits(path, parallel, batch):
    with torch.no_grad():
        return create(path, parallel)(**batch).logits


@pytest.mark.parametrize("family", ["bart_decoder", "pegasus_decoder", "gpt_neo"])
def test_a_packed_row_may_be_longer_than_the_learned_positions(ranks, checkpoint, family):
    path, positions = checkpoint(family), torch.cat([torch.arange(n) for n in (30, 30, 7, 21)])[None]
    ids = torch.randint(3, zoo.VOCAB, positions.shape, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "position_ids": positions}
    documents = documents_of(batch | {"labels": ids, "attention_mask": torch.ones_like(ids)})
    expected = torch.cat([zoo.plain(path)(tokens[None]).logits for tokens, _ in documents], 1)
    torch.testing.assert_close(ranks(2).run(_logits, path, RING, batch)[1], expected)


def _hooked_step(path, batches):
    engine, shapes = ParallelEngine.of(create(path, RING)), []
    if torch.distributed.get_rank() == 0:
        layer = engine.model.rwkv.blocks[1].attention.key
        layer.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape[:2])))
    return finish_step(engine, engine.forward_backward(batches[0])), shapes


def test_a_hook_inside_such_a_mixer_sees_all_rows(ranks, checkpoint):
    path, batches = checkpoint("rwkv"), text_batches(1, 1)
    steps, shapes = zip(*ranks(2).run(_hooked_step, path, batches), strict=True)
    assert shapes[0] == [(2, 11)]
    assert_parity(steps, reference_step(zoo.plain(path), batches))


def _kept_bytes(path, parallel):
    engine, kept = ParallelEngine.of(create(path, parallel, pack=True)), {}
    weights = {own.shape for own in zoo.plain(path).parameters()}

    def pack(tensor):
        if tensor.shape not in weights and tensor.shape[::-1] not in weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = engine.model(input_ids=torch.arange(1024)[None] % zoo.VOCAB)
    output.logits.sum().backward()
    return sum(kept.values())


@pytest.mark.parametrize("family", ["qwen3_next", "mamba2", "deepseek_v4"])
def test_a_rank_keeps_its_share_for_backward(ranks, checkpoint, family):
    alone = ranks(4).run(_kept_bytes, checkpoint(family), {})[0]
    assert max(ranks(4).run(_kept_bytes, checkpoint(family), {"cp_size": 4})) <= 0.3 * alone


def _compiled_step(path, batches, pack):
    engine = compiled(path, RING | {"recompute": True}, pack=pack)
    return finish_step(engine, engine.forward_backward(batches[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pack"), [pytest.param("qwen3_next", True, marks=pytest.mark.long), ("bloom", False)]
)
def test_compiled(ranks, checkpoint, family, pack):
    path, batches = checkpoint(family), packed_batches(1)
    assert_parity(
        ranks(2).run(_compiled_step, path, batches, pack), reference_by_document(zoo.plain(path), batches)
    )


def _class_name(path, model_id):
    return type(create(path, model_id=model_id)).__name__


def test_mindspeeds_id_of_a_sparse_model(ranks, checkpoint):
    assert ranks(1).run(_class_name, checkpoint("glm_moe_dsa"), "glm52")[0].endswith("GlmMoeDsaForCausalLM")
