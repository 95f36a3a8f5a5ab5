"""Random sequences of what people do to a model, on a random layout, beside one plain process.

Each rank runs the plain model too, on the rows of all data ranks. `SEQUENCES=2000` makes it a long run.
"""

import contextlib
import copy
import os
import random

import pytest
import torch

from fsdp_factory import ParallelEngine
from .support.parity import assert_tensors_close, create, full_tensors, joined, plain_model, text_batches

SEQUENCES, AT_A_TIME, LENGTH = int(os.environ.get("SEQUENCES", 20)), 10, 12
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
AXES = [{}, {}, {"fsdp_size": 1}, {"tp_size": 2}, {"tp_size": 2, "sequence_parallel": True}, {"cp_size": 2}]
AXES += [{"pp_size": 2}, {"pp_size": 2, "pp_schedule": "interleaved"}]
SETTINGS = [
    {"reshard_after_forward": False},
    {"recompute": True},
    {"recompute": True, "recompute_policy": "selective"},
    {"ignored_modules": ["model.layers.0.mlp"]},
    {"num_to_backward_prefetch": 2},
]
TOLERANCE = 1e-4
"""Rounding adds up over the steps of a sequence."""


class Twins:
    """A sharded model and a plain one. Each public method does one thing to both."""

    def __init__(self, paths, folder, seed):
        self._draw = draw = random.Random(seed)
        parallel, path, self._has_adapter = dict(draw.choice(AXES)), draw.choice(paths), draw.random() < 0.4
        for setting in SETTINGS:
            parallel |= setting if draw.random() < 0.4 else {}
        peft_config = LORA if self._has_adapter else None
        self._models = create(path, parallel, peft_config=peft_config), plain_model(path, peft_config).train()
        self._engine, self._folder = ParallelEngine.of(self._models[0]), folder / str(seed)
        self._optimizers = [
            torch.optim.SGD(m.parameters(), 0.02, 0.5, weight_decay=0.1) for m in self._models
        ]
        self._gathered = None
        self._losses, self._saved, self._history = [], None, [seed, path.name, parallel, peft_config]

    def _run(self):
        actions = [name for name in vars(Twins) if name[0] != "_"] + ["forward", "backward"] * 3
        try:
            for action in (*self._draw.choices(actions, k=LENGTH), "forward", "backward"):
                self._history.append(action)
                getattr(self, action)()
            assert_tensors_close(
                full_tensors(self._engine), dict(self._models[1].named_parameters()), TOLERANCE
            )
        except BaseException as error:
            error.add_note(str(self._history))
            raise

    def _batches(self):
        by_rank = [own[0] for own in text_batches(self._engine.dp_size, 1, length=self._draw.randint(9, 12))]
        return by_rank[self._engine.dp_rank], joined(by_rank)

    def _call(self, context):
        losses = []
        for model, batch in zip(self._models, self._batches(), strict=True):
            with context(model):
                losses.append(model(**batch).loss)
        torch.testing.assert_close(*losses, rtol=TOLERANCE, atol=0)
        if losses[1].requires_grad:
            self._losses.append(losses)

    def _compare_gradients(self):
        actual = full_tensors(self._engine, grad=True)
        expected = {name: own.grad for name, own in self._models[1].named_parameters()}
        assert [name for name in actual if (actual[name] is None) != (expected[name] is None)] == []
        if any(own is not None for own in expected.values()):
            assert_tensors_close(actual, expected, TOLERANCE)

    def forward(self):
        self._call(contextlib.nullcontext)

    def forward_without_gradients(self):
        mode = self._draw.choice([torch.no_grad, torch.inference_mode])
        self._call(lambda _: mode())

    def forward_without_the_adapter(self):
        if self._has_adapter:
            self._call(lambda model: model.disable_adapter())

    def backward(self):
        """Of one or two of the calls that have had none, in any order."""
        self._draw.shuffle(self._losses)
        if chosen := [self._losses.pop() for _ in self._losses[: self._draw.randint(1, 2)]]:
            for losses in zip(*chosen, strict=True):
                sum(losses).backward()
            self._compare_gradients()

    def forward_backward(self):
        own, everyones = self._batches()
        if (loss := self._models[1](**everyones).loss).requires_grad:
            loss.backward()
            torch.testing.assert_close(
                self._engine.forward_backward([own, own]), loss, rtol=TOLERANCE, atol=0
            )
            self._compare_gradients()

    def freeze_or_unfreeze(self):
        names = [
            name for name, _ in self._models[1].named_modules() if name.endswith(("norm", "mlp", "tokens"))
        ]
        name, trains = self._draw.choice(names), self._draw.random() < 0.4
        for model in self._models:
            model.get_submodule(name).requires_grad_(trains)

    def train_or_eval(self):
        training = self._draw.random() < 0.6
        for model in self._models:
            model.train(training)

    def zero_grad(self):
        set_to_none = self._draw.random() < 0.7
        for model in self._models:
            model.zero_grad(set_to_none)

    def step(self):
        self._losses.clear()  # their weights are gone
        for optimizer in self._optimizers:
            optimizer.step()

    def edit_a_weight(self):
        self._losses.clear()
        name, rebinds = (
            self._draw.choice([n for n, _ in self._models[1].named_parameters()]),
            self._draw.random() < 0.5,
        )
        for weight in (model.get_parameter(name) for model in self._models):
            if rebinds:
                weight.data = 0.9 * weight.data
            else:
                weight.data[-1] = weight.data[0] / 2

    def penalize(self):
        for losses in self._losses[-1:]:
            for index, model in enumerate(self._models):
                losses[index] = losses[index] + 1e-2 * sum(own.square().sum() for own in model.parameters())

    def gather_or_reshard(self):
        if self._gathered:
            self._gathered.__exit__(None, None, None)
        self._gathered = None if self._gathered else self._engine.gathered()
        if self._gathered:
            self._gathered.__enter__()

    def generate(self):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        outputs = (model.generate(input_ids=torch.tensor([[5, 6, 7]]), **options) for model in self._models)
        torch.testing.assert_close(*(output.logits[0] for output in outputs), rtol=1e-3, atol=1e-4)

    def save(self):
        self._engine.save_checkpoint(self._folder, self._optimizers[0])
        self._saved = copy.deepcopy((self._models[1].state_dict(), self._optimizers[1].state_dict()))

    def load(self):
        if self._saved:
            self._losses.clear()
            self._engine.load_checkpoint(self._folder, self._optimizers[0])
            self._models[1].load_state_dict(self._saved[0])
            self._optimizers[1].load_state_dict(copy.deepcopy(self._saved[1]))
            self._models[1].zero_grad()


def _run(paths, folder, seeds):
    for seed in seeds:
        Twins(paths, folder, seed)._run()


@pytest.mark.parametrize("first", range(0, SEQUENCES, AT_A_TIME))
def test_sequences(ranks, checkpoint, tmp_path, first):
    paths = [checkpoint("llama"), checkpoint("qwen3")]
    ranks(2).run(_run, paths, tmp_path, range(first, first + AT_A_TIME))
