"""One side of `checkpoints.py`, run under torchrun. Memory is the host's, where both sides stage."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases import SMOLLM
from meters import PeakMemory, timed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoConfig, LlamaForCausalLM

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.parallel.fsdp.shards import local
from fsdp_factory.training.checkpoint.export import checkpoint_saver

HOST = torch.device("cpu")


class Ours:
    def __init__(self, model: Any, optimizer: Any) -> None:
        self._engine, self._optimizer = ParallelEngine.of(model), optimizer

    def save(self, path: Path, asynchronous: bool) -> Any:
        return self._engine.save_checkpoint(path, self._optimizer, asynchronous=asynchronous)

    def load(self, path: Path) -> None:
        self._engine.load_checkpoint(path, self._optimizer)

    @staticmethod
    def export(path: Path, out: Path) -> None:
        checkpoint_saver(path, None, False).save_pretrained(out)


class Peer:
    """As torch's tutorial does it. It neither verifies its files nor replaces them in one step."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._parts, self._group = (model, optimizer), dist.new_group(backend="gloo")

    def save(self, path: Path, asynchronous: bool) -> Any:
        save = dcp.async_save if asynchronous else dcp.save
        return save(self._state(), checkpoint_id=path, process_group=self._group)

    def load(self, path: Path) -> None:
        dcp.load(state := self._state(), checkpoint_id=path)
        set_state_dict(*self._parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def _state(self) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(*self._parts), strict=True))

    @staticmethod
    def export(path: Path, out: Path) -> None:
        with torch.device("meta"):
            model = LlamaForCausalLM(AutoConfig.from_pretrained(path.with_name("config")))
        model.to(torch.bfloat16).to_empty(device="cpu").tie_weights()
        dcp.load({"model": model.state_dict()}, checkpoint_id=path, no_dist=True)
        model.save_pretrained(out)


def measure_save(cls: Any, folder: Path) -> dict[str, float]:
    model = ModelFactory.create({"model_name_or_path": SMOLLM})
    engine, optimizer = ParallelEngine.of(model), torch.optim.AdamW(model.parameters())
    ids = torch.arange(16)[None]
    engine.forward_backward([{"input_ids": ids, "labels": ids}])
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder / "config")

    def held() -> list[torch.Tensor]:
        moments = (own[name] for own in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq"))
        return [local(tensor).detach() for tensor in (*model.parameters(), *moments)]

    side, shard, results = cls(model, optimizer), sum(tensor.nbytes for tensor in held()), {}
    for name, asynchronous in (("save", False), ("asynchronous save", True)):
        memory, start = PeakMemory(HOST), time.perf_counter()
        future, seconds = timed(lambda a=asynchronous: side.save(folder / f"saved-{a}", a), engine.device)
        if asynchronous:
            results[f"{name}: seconds of stall"] = seconds
            future.result()
        results[f"{name}: seconds"] = time.perf_counter() - start
        results[f"{name}: peak MB"] = memory.bytes() / 1e6
        results[f"{name}: peak / shard"] = results[f"{name}: peak MB"] * 1e6 / shard
    sums = [tensor.sum() for tensor in held()]
    torch._foreach_zero_(held())
    results["load: seconds"] = timed(lambda: side.load(folder / "saved-True"), engine.device)[1]
    assert sums == [tensor.sum() for tensor in held()], "what was loaded is not what was saved"
    return results


def measure_export(cls: Any, folder: Path) -> dict[str, float]:
    memory, start = PeakMemory(HOST), time.perf_counter()
    cls.export(folder / "saved-False", folder / "out")
    return {"export: seconds": time.perf_counter() - start, "export: peak MB": memory.bytes() / 1e6}


def main() -> None:
    work, side, folder, output = sys.argv[1:]
    results = {"save": measure_save, "export": measure_export}[work](
        {"ours": Ours, "peer": Peer}[side], Path(folder)
    )
    everyones = [results] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(everyones, results)
    if not dist.is_initialized() or dist.get_rank() == 0:
        Path(output).write_text(json.dumps({name: max(own[name] for own in everyones) for name in results}))


if __name__ == "__main__":
    main()
