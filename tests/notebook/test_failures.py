"""After an error or an interrupt, the next step is exact, or the ranks refuse to go on."""

import os

import pytest

from fsdp_factory import RankError
from fsdp_factory.toolkit.notebook.messages import Progress
from fsdp_factory.toolkit.notebook.turn import disagreement
from ..support import zoo
from ..support.parity import assert_parity, reference_step, text_batches

pytestmark = pytest.mark.slow

SETUP = """
model = parity.create(path, parallel)
engine = ParallelEngine.of(model)
own = batches[engine.dp_rank]
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

def interrupt(*_):
    if rank == 0:
        os.kill(kernel, signal.SIGINT)

def in_backward(action):
    def arm(module, args, output):
        hook.remove()
        output.register_hook(lambda _: action())
    hook = model.model.layers[0].self_attn.o_proj.register_forward_hook(arm)
"""


@pytest.fixture
def training(two, checkpoint):
    """Sets up a model, and returns the check that its next step is exact."""

    def set_up(family="llama", **parallel):
        path, batches = checkpoint(family), text_batches(1 if parallel.keys() & {"tp_size", "cp_size"} else 2)
        two.push(path=path, batches=batches, parallel=parallel, kernel=os.getpid())
        two.run(SETUP)

        def next_step_is_exact():
            two.run("step = parity.finish_step(engine, engine.forward_backward(own))")
            assert_parity([two.pull("step")], reference_step(zoo.plain(path), batches))

        return next_step_is_exact

    return set_up


@pytest.mark.grid
@pytest.mark.parametrize(
    ("family", "parallel"),
    [("llama", {}), ("llama", {"tp_size": 2}), ("llama", {"cp_size": 2}), ("mixtral", {"ep_size": 2})],
)
def test_an_interrupted_loop_stops_between_steps(two, training, family, parallel):
    next_step_is_exact = training(family, recompute=True, **parallel)
    with pytest.raises(KeyboardInterrupt, match=r"in step.*were dropped"):
        two.run("in_backward(interrupt)\nwhile True:\n    engine.forward_backward(own)\n    optimizer.step()")
    next_step_is_exact()


def test_an_interrupt_inside_a_backward_that_never_ends(two, training):
    next_step_is_exact = training(ignored_modules=["*norm"])
    with pytest.raises(KeyboardInterrupt, match="in step"):
        two.run("in_backward(lambda: interrupt() or time.sleep(600))\nmodel(**own[0]).loss.backward()")
    next_step_is_exact()


def test_a_cell_may_catch_the_interrupt_and_save_a_whole_step(two, training, tmp_path):
    next_step_is_exact = training()
    two.run(f"""
loader, steps = engine.dataloader(range(100_000), 1), 0
try:
    in_backward(interrupt)
    for _ in loader:
        for batch in own:
            model(**batch).loss.backward()
        engine.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
except KeyboardInterrupt:
    model.save_pretrained({str(tmp_path)!r})
assert loader.state_dict()["cursor"] == 2 * steps > 0
""")
    assert (tmp_path / "model.safetensors").exists()
    next_step_is_exact()


def test_a_step_that_never_ends_is_dropped_though_the_interrupt_is_caught(two, training, capsys):
    next_step_is_exact = training()
    two.run("""
try:
    in_backward(interrupt)
    while True:
        engine.forward_backward(own)
except KeyboardInterrupt:
    pass
""")
    assert "were dropped" in capsys.readouterr().err
    next_step_is_exact()


def test_ranks_may_generate_for_unequally_long(two, training):
    training()
    two.run("count = 2 + 3 * rank\ntokens = model.generate(min_new_tokens=count, max_new_tokens=count)")
    assert two.pull("tokens").shape == (1, 3)


def test_an_error_on_one_rank_between_calls_loses_nothing(two, training):
    next_step_is_exact = training()
    with pytest.raises(RankError, match=r"(?s)^on rank 1:.*bad row.*in step.*were dropped"):
        two.run("engine.forward_backward(own)\nassert rank == 0, 'bad row'\noptimizer.step()")
    next_step_is_exact()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("if rank == 0:\n    model(**own[0])", "rank 0 calls the model, but rank 1 finished"),
        ("if rank == 0:\n    model.save_pretrained('never')", "rank 0 calls save_pretrained"),
        (
            "engine.full_tensor('lm_head.weight') if rank else model.generate()",
            "but rank 1 calls full_tensor",
        ),
    ],
)
def test_a_call_on_one_rank_is_an_error_and_no_hang(two, training, code, words):
    next_step_is_exact = training()
    with pytest.raises(RankError, match=words):
        two.run(code)
    next_step_is_exact()


def test_a_typo_between_two_halves_of_a_step_changes_nothing(two, training):
    training()
    two.run(
        "engine.forward_backward(own)\nexpected = parity.full_tensors(engine, grad=True)\nmodel.zero_grad()"
    )
    two.run("engine.forward_backward(own)")
    with pytest.raises(RankError, match=r"keep their variables\.$"):
        two.run("optimzer.step()")
    two.run("parity.assert_identical(parity.full_tensors(engine, grad=True), expected)")


def test_a_rank_that_is_slow_to_stop_is_waited_for(two, tmp_path):
    two.push(done=tmp_path / "done")
    code = """
signal.signal(signal.SIGINT, signal.SIG_IGN)
assert rank == 0
while not done.exists():
    time.sleep(0.01)
"""
    with pytest.raises(RankError, match=r"(?s)AssertionError.*Still running on rank 0"):
        two.run(code)
    assert [own.state for own in two.status().ranks] == ["busy", "idle"]
    (tmp_path / "done").touch()
    while two.status().ranks[0].state == "busy":
        pass
    two.run("dist.barrier()")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "in_backward(lambda: None if rank == 0 else {}['lost'])\nengine.forward_backward(own)",
            r"^on rank 1:.*KeyError: 'lost'.*Still running on rank 0",
        ),
        ("if rank == 0:\n    model.lm_head.weight.full_tensor()", r"full_tensor\(\).*rank 1 did not join"),
        (
            "assert rank == 0\nmodel.lm_head.weight.detach().mul_(2)",
            "differ in the updates of the weights",
        ),
        ("if rank == 0:\n    dist.all_reduce(torch.ones(1), async_op=True)\n1 / 0", "began a collective"),
    ],
)
def test_ranks_that_are_out_of_step_refuse_to_go_on(two, training, code, words):
    training()
    with pytest.raises(RankError, match=rf"(?s){words}.*%ranks restart") as caught:
        two.run(code)
    assert caught.value.needs_restart
    with pytest.raises(RankError, match="%ranks restart"):
        two.run("engine.forward_backward(own)")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "if rank:\n    with torch.no_grad():\n        model.lm_head.weight.mul_(2)",
            "updates of the weights",
        ),
        ("optimizer.step()\noptimizer.param_groups[0]['lr'] = rank", "learning rate"),
        ("loader = engine.dataloader(range(8), 1)\nloader.set_epoch(rank)", "epoch of loader"),
        (
            "try:\n    optimizer.step(lambda: 1 / 0)\nexcept ZeroDivisionError:\n    pass",
            "inside optimizer.step",
        ),
        ("optimizer.step()", None),
    ],
)
def test_what_would_set_the_ranks_apart_is_seen(two, training, code, words):
    training()
    two.run(code)  # it succeeds, so the ranks need no restart
    reason = disagreement({rank: answer.progress for rank, answer in two._session.link.answers.items()})
    assert words in reason if words else reason is None


def test_a_backend_that_does_not_count_is_not_trusted():
    assert disagreement({0: Progress({("0", (0,)): None}, {}, False, set())})
