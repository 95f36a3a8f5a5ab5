"""Fine-tunes a language model in a loop of its own, saves it, and samples from that with plain transformers.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --parallel.recompute

The default data teaches a chat model about an invented lighthouse.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_factory import (
    ModelFactory,
    ParallelArguments,
    ParallelEngine,
    PlanError,
    SampleCollator,
    load_arguments,
    read_samples,
)


def parse_flags() -> tuple[argparse.Namespace, list[str]]:
    """Returns the script's own flags, and the `--section.field` ones for `load_arguments`."""
    fields = ParallelArguments.model_fields
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parallel arguments:\n"
        + "".join(f"  --parallel.{name}\n        {field.description}\n" for name, field in fields.items())
        + "\n--model.FIELD and --optimization.FIELD work the same way.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).with_name("lighthouse.jsonl"),
        help='a data file, such as .jsonl of {"prompt", "response"} lines, or .txt of one text a line',
    )
    parser.add_argument("--output", type=Path, default=Path("out"))
    parser.add_argument("--epochs", type=positive, default=5)
    parser.add_argument("--batch-size", type=positive, default=3, help="rows for each data rank")
    parser.add_argument("--max-length", type=positive, default=512, help="longer samples are cut")
    parser.add_argument("--lr", type=float, default=2e-4)
    return parser.parse_known_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def train(engine: ParallelEngine, loader: Any, epochs: int, lr: float) -> None:
    optimizer = torch.optim.AdamW(engine.model.parameters(), lr=lr)
    is_first = dist.get_rank() == 0
    with tqdm(desc="Training", total=epochs * len(loader), disable=not is_first) as bar:
        for epoch in range(1, epochs + 1):
            losses = []
            for batch in loader:
                losses.append(engine.forward_backward([batch]).item())
                norm = engine.clip_grad_norm_(1.0)
                optimizer.step()
                optimizer.zero_grad()
                bar.set_postfix(loss=losses[-1], norm=norm.item(), refresh=False)
                bar.update()
            if is_first:
                bar.write(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")


def sample_from(folder: Path, sample: Any) -> None:
    """Uses nothing but transformers."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    start = " ".join(sample.text.split()[:4]) if sample.text else sample.messages[-2]["content"]
    if sample.messages and tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(sample.messages[:-1], add_generation_prompt=True)
    else:
        inputs = tokenizer(start + "\n" * bool(sample.messages))
    ids = torch.tensor([inputs["input_ids"]])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, do_sample=False)
    print(f"> {start}\n{tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)}")


def main() -> None:
    flags, overrides = parse_flags()
    samples = read_samples(flags.data)
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--output {flags.output} cannot be a folder: {error.strerror}.")
    args = load_arguments(None, ["--model.model_name_or_path", flags.model, *overrides])

    model = ModelFactory.create(*args)
    engine = ParallelEngine.of(model)
    tokenizer = AutoTokenizer.from_pretrained(args.model.model_name_or_path)
    if not model.can_generate() or model.config.is_encoder_decoder or tokenizer.eos_token_id is None:
        sys.exit(f"--model needs a causal language model, and {flags.model} is a {type(model).__name__}.")
    collator = SampleCollator(tokenizer, flags.max_length)
    if not (useful := next((own for own in samples if not collator.encode(own).dropped), None)):
        sys.exit(f"--max-length {flags.max_length} cuts off every response, which leaves nothing to learn.")
    loader = engine.dataloader(samples, flags.batch_size, collate_fn=collator)
    train(engine, loader, flags.epochs, flags.lr)

    model.save_pretrained(flags.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(flags.output)
        sample_from(flags.output, useful)


if __name__ == "__main__":
    try:
        main()
    except PlanError as error:
        sys.exit(f"error: {error}")
