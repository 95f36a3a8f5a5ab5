"""One process, with no launcher and no extension."""

import pytest

from ..support.kernel import Kernel
from ..support.launch import launch

pytestmark = pytest.mark.slow

BUILD = """
model = parity.create(path, {})
engine = ParallelEngine.of(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, weight_decay=0.0)
"""
STEP = "engine.forward_backward(batches)\noptimizer.step()\noptimizer.zero_grad()"
WATCH = "weights = [weakref.ref(own) for own in model.parameters()]"
ALIVE = "print(sum(own() is not None for own in weights))"
EXACT = """
step = parity.finish_step(engine, engine.forward_backward(batches))
parity.assert_parity([step], parity.reference_step(zoo.plain(path), [batches]))
"""


@pytest.fixture(scope="module")
def kernel(checkpoint):
    with Kernel() as kernel:
        kernel.run(f"""
import gc, time, weakref, torch
from fsdp_factory import ParallelEngine
from tests.support import parity, zoo
path, (batches,) = {str(checkpoint("llama"))!r}, parity.text_batches(1)
gc.disable()  # so that nothing is freed by luck
""")
        yield kernel


@pytest.mark.parametrize(
    "replacement", [BUILD.replace("{}", "{'recompute': True}"), "del model, engine, optimizer"]
)
def test_a_model_is_freed_though_it_was_displayed_and_in_a_traceback(kernel, replacement):
    for code in (BUILD, STEP, WATCH, "model", "model, optimizer", "model(**batches[0])"):
        kernel.run(code)
    assert "Mesh" in kernel.run("engine").shown[0]["text/html"]
    assert (
        "PlanError"
        in kernel.attempt("engine.forward_backward([{'input_ids': torch.ones(1, 2).long()}])").error
    )
    assert kernel.run(ALIVE).text != "0\n"
    kernel.run(replacement)
    assert kernel.run(ALIVE).text == "0\n"


def test_a_deleted_model_is_freed_before_the_next_is_built(kernel):
    for code in (BUILD, WATCH, "engine"):
        kernel.run(code)
    assert kernel.run(f"del model, engine, optimizer\n{BUILD}\n{ALIVE}").text.endswith("\n0\n")


def test_a_model_goes_with_the_last_thing_that_held_it(kernel):
    kernel.run(f"{BUILD}\n{WATCH}\noutput = model(**batches[0])")
    kernel.run("scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)")
    for code in ("del model, engine, optimizer", "del scheduler", "output = None"):
        assert kernel.run(ALIVE).text != "0\n"
        kernel.run(code)
    assert kernel.run(ALIVE).text == "0\n"


def test_a_model_that_still_has_a_name_stays(kernel):
    kernel.run(f"{BUILD}\nkept = [engine]")
    kernel.run(BUILD)
    kernel.run(f"engine = kept.pop()\n{EXACT}")


@pytest.mark.parametrize(
    "code",
    [
        "model.model.layers[0].mlp.register_forward_hook(in_backward)\nmodel(**batches[0]).loss.backward()",
        "engine.forward_backward(batches)\nsleep()",
        "try:\n    engine.forward_backward(batches)\n    sleep()\nexcept KeyboardInterrupt:\n    pass",
    ],
)
def test_the_step_after_an_interrupt_is_exact(kernel, code):
    kernel.run(f"""{BUILD}
def sleep(*_):
    print("asleep", flush=True)
    time.sleep(600)

def in_backward(module, args, output):
    module._forward_hooks.clear()
    output.register_hook(sleep)
""")
    cell = kernel.attempt(code, once="asleep")
    assert (cell.error or "").startswith("KeyboardInterrupt") == ("except" not in code)
    assert "were dropped" in cell.text
    kernel.run(EXACT)


def test_a_broken_off_update_is_reported(kernel):
    kernel.run(BUILD)
    assert "only some weights may be updated" in kernel.attempt("optimizer.step(lambda: 1 / 0)").text


def test_a_script_frees_a_dropped_model_too(checkpoint, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import gc, weakref
from fsdp_factory import ModelFactory
gc.disable()
first = weakref.ref(ModelFactory.create({str(checkpoint("llama", vocab_size=150_000))!r}))
ModelFactory.create({str(checkpoint("llama"))!r})
assert first() is None
""")
    run = launch(script)
    assert run.returncode == 0, run.stderr
