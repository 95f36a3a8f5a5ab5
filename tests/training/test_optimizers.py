"""Each optimizer on ranks, beside its library's own in one process, and through a checkpoint."""

import functools

import pytest
import torch
import transformers
from torchao.optim import AdamW8bit

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.config.sizes import Grid
from fsdp_factory.parallel.placement import Placement, Split
from fsdp_factory.training.optim import owners
from ..support import zoo
from ..support.parity import assert_identical, create, full_tensors, text_batches

TP, EP = {"tp_size": 2}, {"ep_size": 2}
WIDE = {
    "phi3": {"hidden_size": 64, "intermediate_size": 96},
    "gpt2": {"n_embd": 128, "n_layer": 1},
    "mixtral": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1},
}
OPTIONS = {"lr": 0.01, "weight_decay": 0.1}


def gradient(name, shape, step):
    """Given outright, since an optimizer that divides by it would amplify the rounding of a real one."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode()) + 1000 * step))


def _steps(model, optimizers, steps):
    for step in steps:
        for name, parameter in model.named_parameters():
            is_unused = step == 1 and ("o_proj" in name or "attn.c_proj" in name)
            full = gradient(name, parameter.shape, step)
            parameter.grad = None if is_unused else torch.empty_like(parameter).copy_(full).detach()
        for optimizer in optimizers:
            optimizer.step()


def _groups(named):
    return [
        {"params": [p for _, p in named if p.ndim > 1]},
        {"params": [p for _, p in named if p.ndim < 2], "weight_decay": 0.0},
    ]


class PlainMuon:
    """torch's, on each matrix by itself as [outputs, inputs]. A `gate_up_proj` is cut into `parts`."""

    def __init__(self, named, parts=1):
        self.views = []
        for name, parameter in named:
            cut = functools.partial(self._matrices, name, parts if "gate_up" in name else 1)
            self.views += [
                (parameter, cut, turn, own.clone()) for turn, own in enumerate(cut(parameter.detach()))
            ]
        self.optimizer = torch.optim.Muon([own for *_, own in self.views], **OPTIONS)

    @staticmethod
    def _matrices(name, parts, tensor):
        stack = (tensor.T if ".c_" in name else tensor).unsqueeze(0).flatten(0, -3)
        return [part for matrix in stack for part in matrix.chunk(parts)]

    def step(self):
        for parameter, cut, turn, own in self.views:
            own.grad = None if parameter.grad is None else cut(parameter.grad)[turn].clone()
        self.optimizer.step()
        for parameter, cut, turn, own in self.views:
            cut(parameter.detach())[turn].copy_(own)


def _library(name, model, parts=1):
    named = list(model.named_parameters())
    if name == "muon":
        hidden = {
            n: p for n, p in named if p.ndim > 1 and (".layers." in n or ".h." in n) and "gate." not in n
        }
        return [
            PlainMuon(hidden.items(), parts),
            torch.optim.AdamW(_groups([o for o in named if o[0] not in hidden]), **OPTIONS),
        ]
    cls = {"adamw": torch.optim.AdamW, "adamw_8bit": AdamW8bit, "adafactor": torch.optim.Adafactor}
    cls["trainer's"] = functools.partial(transformers.Adafactor, scale_parameter=False, relative_step=False)
    return [cls[name](_groups(named), **OPTIONS)]


def _ours(name, engine, **options):
    if name == "trainer's":
        return [engine.optimizer("adafactor", relative_step=False, **OPTIONS)]
    return [engine.optimizer(name, **OPTIONS, **options)]


def _plain(path, name, parts=1):
    model = zoo.plain(path)
    with torch.compiler.set_stance("force_eager"), pytest.MonkeyPatch.context() as patch:
        if name == "muon":  # so that torch's is exact too, however its release spells the cast
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            patch.setattr(torch, "bfloat16", torch.float32)
        _steps(model, _library(name, model, parts), range(5))
    return dict(model.named_parameters())


def _run(path, parallel, make, steps, save=None, load=None):
    engine = ParallelEngine.of(create(path, parallel))
    optimizers = make(engine)
    if load:
        engine.load_checkpoint(load, optimizers)
    _steps(engine.model, optimizers, steps)
    if save:
        engine.save_checkpoint(save, optimizers)
    return full_tensors(engine)


def assert_same_update(actual, expected, path, tolerance=1e-4):
    for name, start in zoo.plain(path).named_parameters():
        error = (actual[name] - expected[name]).norm() / (expected[name] - start).norm()
        assert error <= tolerance, f"the update of {name} is off by {error:.1e}"


@pytest.mark.grid
@pytest.mark.parametrize("name", ["adamw", "adamw_8bit", "adafactor", "trainer's", "muon"])
@pytest.mark.parametrize(
    ("family", "before", "after"),
    [
        ("phi3", (4, {"tp_size": 4}), (3, {})),
        ("phi3", (4, TP | {"ignored_modules": ["*.o_proj"]}), (2, {"shard_placement_fn": "shard_by_dim_1"})),
        ("gpt2", (4, TP | {"fsdp_size": 1}), (4, {"cp_size": 2})),
        ("mixtral", (4, EP), (2, TP)),
        ("gpt2", (4, {"pp_size": 2}), (4, TP | {"pp_size": 2})),
        ("mixtral", (4, EP | {"ep_fsdp_size": 1, "fsdp_size": 2}), (1, {})),
    ],
    ids=str,
)
def test_updates_are_the_librarys_and_go_on_in_another_layout(
    ranks, checkpoint, tmp_path, name, family, before, after
):
    path, make = (
        checkpoint(family, **WIDE[family]),
        functools.partial(_ours, name, **{"ns_dtype": "fp32"} if name == "muon" else {}),
    )
    saved = ranks(before[0]).run(_run, path, before[1], make, range(3), save=tmp_path)
    assert_identical(saved, saved[:1] * before[0])
    resumed = ranks(after[0]).run(_run, path, after[1], make, range(3, 5), load=tmp_path)[0]
    # A value within a rounding of the middle between two bytes may get either.
    assert_same_update(resumed, _plain(path, name), path, 1e-3 if name == "adamw_8bit" else 1e-4)
    if name == "adamw_8bit":
        assert_same_update(resumed, ranks(1).run(_run, path, {}, make, range(5))[0], path, 1e-6)


def test_muon_splits_as_it_is_told_and_agrees_with_torch_in_bf16(ranks, checkpoint):
    path = checkpoint("phi3", **WIDE["phi3"])
    split = functools.partial(_ours, "muon", split={"*.gate_up_proj": 2}, ns_dtype=torch.float32)
    assert_same_update(ranks(2).run(_run, path, TP, split, range(5))[0], _plain(path, "muon", 2), path)
    _steps(model := zoo.plain(path), _library("muon", model), range(5))
    actual = ranks(2).run(_run, path, TP, functools.partial(_ours, "muon"), range(5))[0]
    assert_same_update(actual, dict(model.named_parameters()), path, 2e-2)


def _on_an_npu(path):
    results = []
    for name in ("adamw", "adafactor", "muon", "adamw_8bit"):
        engine = ParallelEngine.of(create(path, TP, quantize_frozen="nf4", freeze_modules="*.self_attn"))
        optimizer = engine.optimizer(name, **{"ns_dtype": "fp32"} if name == "muon" else {})
        for _ in range(2):
            engine.forward_backward(
                text_batches(1)[0], lambda scores, _: -scores.logprobs.sum(), entropy=True
            )
            engine.sleep(optimizer)
            engine.wake()
            optimizer.step()
            optimizer.zero_grad()
        results.append(engine.token_logprobs(text_batches(1)[0][0]).logprobs)
    return results


@pytest.mark.slow
def test_an_npu_gives_what_the_cpu_does(ranks, checkpoint):
    path = checkpoint("phi3", **WIDE["phi3"])
    results = (ranks(2, device).run(_on_an_npu, path)[0] for device in ("npu", "cpu"))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def _signs(matrices, group):
    return matrices.sign()


def _with_a_step_of_my_own(path):
    engine = ParallelEngine.of(create(path, TP))
    options = {
        "lr": 0.5,
        "weight_decay": 0,
        "adamw_lr": 0,
        "adamw_modules": "*.self_attn",
        "orthogonalize": _signs,
    }
    optimizer, before = engine.optimizer("MUON", **options), full_tensors(engine)
    engine.forward_backward(text_batches(1)[0])
    gradients = full_tensors(engine, grad=True)
    optimizer.step()
    for name, after in full_tensors(engine).items():
        factor = max(1, after.shape[0] / after.shape[-1]) ** 0.5 * (".mlp." in name)
        torch.testing.assert_close(
            before[name] - after, 0.5 * factor * gradients[name].sign(), rtol=1e-2, atol=1e-6
        )


def test_muon_takes_a_step_of_the_users(ranks, checkpoint):
    ranks(2).run(_with_a_step_of_my_own, checkpoint("qwen3"))


def _interleaved(path):
    engine, seen = ParallelEngine.of(create(path)), set()
    for name, parameter in engine.model.named_parameters():
        if name.endswith("gate_up_proj"):
            parameter.grad = torch.empty_like(parameter).copy_(torch.arange(parameter.shape[-1]) % 2)

    def note(matrices, _):
        seen.update(len(own.unique()) for own in matrices)
        return matrices

    engine.optimizer("muon", split={"*.gate_up_proj": "interleaved"}, orthogonalize=note).step()
    return seen


def test_muon_takes_alternating_outputs_apart(ranks, checkpoint):
    assert ranks(2).run(_interleaved, checkpoint("gpt_oss")) == [{1}, {1}]


class Lamb(torch.optim.Optimizer):
    """Not elementwise, and with state in other forms than the weight's."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[parameter]
            state["rows"] = state.get("rows", 0) * 0.5 + parameter.grad.square().mean(-1, keepdim=True)
            state["norm"] = state.get("norm", 0) * 0.5 + parameter.norm()
            update = parameter.grad / state["rows"].sqrt()
            parameter.sub_(0.01 * update * state["norm"] / update.norm())


def _users_own(owner):
    parameters = list(
        getattr(owner, "model", owner).parameters()
        if isinstance(owner, ParallelEngine)
        else owner.parameters()
    )
    matrices, vectors = ([p for p in parameters if (p.ndim > 1) == wanted] for wanted in (True, False))
    return [
        torch.optim.Adafactor(matrices[::3] + vectors[::2]),
        transformers.Adafactor(matrices[1::3] + vectors[1::2]),
        Lamb(matrices[2::3]),
    ]


def test_a_list_of_the_users_own_gives_one_process_through_a_checkpoint(ranks, checkpoint, tmp_path):
    path = checkpoint("phi3")
    _steps(model := zoo.plain(path), _users_own(model), range(5))
    ranks(4).run(_run, path, TP, _users_own, range(3), save=tmp_path)
    resumed = ranks(3).run(_run, path, {}, _users_own, range(3, 5), load=tmp_path)[0]
    assert_same_update(resumed, dict(model.named_parameters()), path)


def _refusals(path, out):
    engine = ParallelEngine.of(model := create(path))
    engine.forward_backward(text_batches(2)[engine.dp_rank])
    engine.save_checkpoint(out, [engine.optimizer("muon")])
    local = torch.optim.SGD(model.parameters())
    local.state[model.lm_head.weight]["rows"] = model.lm_head.weight.to_local().detach().sum(0)
    calls = {
        "is unknown. Use one of adamw,": lambda: engine.optimizer("lion"),
        "no option 'momentun'.*momentum": lambda: engine.optimizer("muon", momentun=0.9),
        "lr=-1 must be": lambda: engine.optimizer("adafactor", lr=-1),
        "two numbers": lambda: engine.optimizer("adamw_8bit", betas=0.9),
        "matches nothing": lambda: engine.optimizer("muon", split={"*.qkv": 3}),
        "cannot cut the 40 outputs": lambda: engine.optimizer("muon", split={"*.up_proj": 3}),
        "True or False": lambda: engine.optimizer("muon", nesterov="false"),
        "needs use_muon": lambda: engine.optimizer("muon").add_param_group(
            {"params": [model.lm_head.weight]}
        ),
        "input's shape": lambda: engine.optimizer("muon", orthogonalize=lambda own, _: own[0]).step(),
        "would depend on the layout": lambda: AdamW8bit(model.parameters()).step(),
        "for each rank by itself": lambda: engine.save_checkpoint(out, local),
        "in several optimizers": lambda: engine.save_checkpoint(out, [local, engine.optimizer("adamw")]),
        r"has 1 optimizer\(s\), and 3": lambda: engine.load_checkpoint(out, _users_own(engine)),
        "and this one AdamW": lambda: engine.load_checkpoint(out, engine.optimizer("adamw")),
    }
    for cause, call in calls.items():
        with pytest.raises(PlanError, match=cause):
            call()


def test_bad_options_and_optimizers_are_refused_on_all_ranks(ranks, checkpoint, tmp_path):
    ranks(2).run(_refusals, checkpoint("qwen3"), tmp_path)


def test_owners_share_the_work_and_whole_experts_stay_at_home(monkeypatch):
    monkeypatch.setattr(owners, "BUCKET", 2**16)
    dense = [Placement(shape, Grid(1, 4)) for shape in [(256, 128), (64, 128), (128, 128), (128, 384)] * 6]
    experts = Placement((16, 64, 128), Grid(1, 1, 4), Split.even(0, 16, 4))
    buckets = owners.assign([*dense, experts])
    tasks = [task for bucket in buckets for task in bucket]
    loads = [sum(task.cost for task in tasks if task.owner == rank) for rank in range(4)]
    assert len(buckets) > 2
    assert max(loads) <= 1.05 * sum(loads) / 4
    assert all(piece.rank == task.owner for task in tasks if len(task.shape) == 3 for piece in task.pieces)
