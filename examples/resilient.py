"""Trains through killed ranks, preemption and bad batches, and ends with the weights of a quiet run.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/resilient.py

Kill a rank, and torchrun starts all again from the last checkpoint. On SIGTERM, which schedulers send before
they take a job's hosts away, it saves at the next step and ends. The same command then goes on from there.
"""

import argparse
import itertools
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from finetune import positive
from transformers import AutoTokenizer

from fsdp_factory import ModelFactory, ParallelEngine, PlanError, SampleCollator, load_arguments, read_samples

DEFAULTS = ["--model.model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--parallel.timeout", "600"]


def on_any_rank(is_true: bool, device: torch.device) -> bool:
    """A signal reaches the ranks at different moments, or only some of them."""
    count = torch.tensor(int(is_true), device=device)
    dist.all_reduce(count)
    return bool(count)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=Path("out"), help="a folder that all hosts share")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--save-every", type=positive, default=5)
    flags, overrides = parser.parse_known_args()
    args = load_arguments(None, DEFAULTS + overrides)

    model = ModelFactory.create(*args)
    engine = ParallelEngine.of(model)
    torch.manual_seed(args.model.seed)  # for dropout; a checkpoint holds the state from then on
    tokenizer = AutoTokenizer.from_pretrained(args.model.model_name_or_path)
    samples = read_samples(Path(__file__).with_name("lighthouse.jsonl"))
    loader = engine.dataloader(samples, batch_size=2, collate_fn=SampleCollator(tokenizer, 128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    state, checkpoints = {"optimizer": optimizer, "dataloader": loader}, flags.output / "checkpoints"

    done = 0
    if on_any_rank(any(checkpoints.glob("*/checkpoint.json")), engine.device):  # only a whole one has it
        done = engine.load_checkpoint(checkpoints, **state)["step"]
        say(f"resumed after step {done}")
    must_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: must_stop.set())

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in range(done + 1, flags.steps + 1):
        loss = engine.forward_backward([next(batches)])
        if engine.clip_grad_norm_(1.0).isfinite():  # the same answer on all ranks
            optimizer.step()
            say(f"step {step}: loss {loss:.4f}")
        else:
            say(f"step {step}: skipped, since the gradient is not finite")
        optimizer.zero_grad()
        stops = on_any_rank(must_stop.is_set(), engine.device)
        if stops or step % flags.save_every == 0:
            engine.save_checkpoint(checkpoints / f"step-{step}", **state, extra={"step": step}, keep_last=2)
        if stops:
            say(f"stopped after step {step}")
            return
    model.save_pretrained(flags.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(flags.output)


if __name__ == "__main__":
    try:
        main()
    except PlanError as error:
        sys.exit(f"error: {error}")
