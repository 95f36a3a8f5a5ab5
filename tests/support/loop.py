"""A plain training loop with all that a checkpoint holds, and one global batch on every layout."""

import torch

from fsdp_factory import ParallelEngine
from . import zoo
from .parity import create, full_tensors


class Loop:
    def __init__(self, path, parallel, optimizer=torch.optim.AdamW, samples=32, **model_args):
        self.engine = engine = ParallelEngine.of(create(path, parallel, **model_args))
        parameters = list(engine.model.parameters())
        groups = [{"params": [p for p in parameters if (p.ndim > 1) == is_matrix]} for is_matrix in (1, 0)]
        groups[1]["weight_decay"] = 0.0
        # A large eps, or Adam would turn the rounding of tiny gradients into whole steps.
        self.optimizer = optimizer(
            groups, lr=1e-2, **{} if optimizer is torch.optim.Adafactor else {"eps": 1e-2}
        )
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        rows = torch.randint(3, zoo.VOCAB, (samples, 9), generator=torch.Generator().manual_seed(0))
        self.loader = engine.dataloader([{"input_ids": r, "labels": r} for r in rows], 12 // engine.dp_size)
        self._batches = self._endless()

    def step(self):
        loss = self.engine.forward_backward([next(self._batches)])
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss

    def save(self, folder, **options):
        return self.engine.save_checkpoint(folder, self.optimizer, self.scheduler, self.loader, **options)

    def load(self, folder):
        self._batches = self._endless()
        return self.engine.load_checkpoint(folder, self.optimizer, self.scheduler, self.loader)

    def state(self):
        engine, state = self.engine, self.optimizer.state
        whole = {"weights": full_tensors(engine)}
        for moment in ("exp_avg", "root of exp_avg_sq"):  # both in the units of a gradient
            for parameter, own in state.items():
                parameter.grad = own[moment] if moment in own else own["exp_avg_sq"].sqrt()
            whole[moment] = full_tensors(engine, grad=True)
        engine.model.zero_grad()
        steps = sorted(int(own["step"]) for own in state.values())
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return whole | {"counters": (steps, rates, self.scheduler.last_epoch, self.loader.state_dict())}

    def two_more_steps(self):
        """They cross the end of an epoch."""
        losses = torch.stack([self.step(), self.step()])
        return self.state() | {"losses": losses}

    def _endless(self):
        while True:
            yield from self.loader


def straight(path, parallel, folder, asynchronous=False, **model_args):
    """The states after two steps, where it saves, and after four."""
    loop = Loop(path, parallel, **model_args)
    loop.two_more_steps()
    future = loop.save(folder, extra={"step": 2}, asynchronous=asynchronous)
    states = loop.state(), loop.two_more_steps()
    assert future.result() is None if asynchronous else future is None
    return states


def resumed(path, parallel, folder, **model_args):
    loop = Loop(path, parallel, **model_args)
    assert loop.load(folder) == {"step": 2}
    return loop.state(), loop.two_more_steps()
