"""Fine-tunes a language model, saves it, and samples from the saved files with plain transformers.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --parallel.recompute

The default data teaches a chat model about an invented lighthouse.
"""

import argparse
import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_factory import ModelFactory, ParallelArguments, ParallelEngine, PlanError, load_arguments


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
        help='a .jsonl file of {"prompt", "response"} or {"text"} lines, or a .txt file of one text a line',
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


def read_samples(path: Path) -> list[tuple[str, str]]:
    """Returns (prompt, text to learn) pairs. Plain text has an empty prompt."""
    if path.suffix.lower() not in (".jsonl", ".txt"):
        sys.exit(f"{path}: the data must be a .jsonl or a .txt file.")
    try:
        content = path.read_bytes()
        lines = re.split(r"\r\n?|\n", content.decode(json.detect_encoding(content)))
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path} cannot be read as UTF-8 text: {error}")
    samples = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            is_json = path.suffix.lower() == ".jsonl"
            row = json.loads(line, object_pairs_hook=without_duplicates) if is_json else {"text": line}
        except json.JSONDecodeError as error:
            sys.exit(
                f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}). Each line must be one "
                "whole object: no list around them, no comments or Markdown fence, no comma at the end."
            )
        except (ValueError, RecursionError) as error:
            sys.exit(f"{path}, line {number}: {error}.")
        match row:
            case {"prompt": str(prompt), "response": str(response)}:
                samples.append((prompt, response))
            case {"text": str(text)}:
                samples.append(("", text))
            case _:
                sys.exit(f'{path}, line {number}: expected "prompt" and "response", or "text", as strings.')
    return samples or sys.exit(f"{path} holds no samples.")


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice; keep one")
    return row


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    if prompt and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return tokenizer(f"{prompt}\n" if prompt else "")["input_ids"]


def collate(tokenizer: Any, max_length: int, samples: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
    inputs, labels = [], []
    for prompt, text in samples:
        given = encode_prompt(tokenizer, prompt)
        learnt = [*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        inputs.append(torch.tensor(given + learnt)[:max_length])
        labels.append(torch.tensor([-100] * len(given) + learnt)[:max_length])
    return {
        "input_ids": pad_sequence(inputs, batch_first=True, padding_value=tokenizer.eos_token_id),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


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


def sample_from(folder: Path, prompt: str, text: str) -> None:
    """Uses nothing but transformers."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    start = prompt or " ".join(text.split()[:4])
    ids = torch.tensor([encode_prompt(tokenizer, prompt) if prompt else tokenizer(start)["input_ids"]])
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
    if min(len(encode_prompt(tokenizer, prompt)) for prompt, _ in samples) >= flags.max_length:
        sys.exit(f"--max-length {flags.max_length} cuts off every response, which leaves nothing to learn.")
    loader = engine.dataloader(
        samples, flags.batch_size, collate_fn=partial(collate, tokenizer, flags.max_length)
    )
    train(engine, loader, flags.epochs, flags.lr)

    model.save_pretrained(flags.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(flags.output)
        sample_from(flags.output, *samples[0])


if __name__ == "__main__":
    try:
        main()
    except PlanError as error:
        sys.exit(f"error: {error}")
