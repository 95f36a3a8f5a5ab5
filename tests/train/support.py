"""A tokenizer that needs no download, data files, and runs on a pool of ranks."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import torch
import trl
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from fsdp_factory import PlanError
from fsdp_factory.config.run import load_run
from fsdp_factory.toolkit.train.api import train

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
_SPECIAL = [
    "<|im_start|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|start|>",
    "<|end|>",
    "<|return|>",
]
_WORDS = "tide rock seal fog lamp gull wind stair keeper night".split()  # noqa: SIM905
VOCAB = 280


def make_tokenizer(template="qwen2_5"):
    """Of bytes, and a few merges that can reach over an answer's edge."""
    merges = [("Ċ", "Ċ"), ("t", "h"), ("Ġ", "t"), ("e", "r")]
    pieces = [
        "<pad>",
        "<s>",
        "<|im_end|>",
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *map("".join, merges),
    ]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>")
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    tokenizer.chat_template = template and (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer


def texts(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(_WORDS, k=generator.randint(1, 6))) + f" {n}" for n in range(count)]


def alpaca(count, seed=0):
    pairs = zip(texts(count, seed), texts(count, seed + 1), strict=True)
    return [{"system": "s", "instruction": question, "output": answer} for question, answer in pairs]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_megatron(prefix, sequences, dtype="<u2", marks=None):
    """From the format's description, apart from the package's own writer."""
    lengths = [len(own) for own in sequences]
    marks = range(len(lengths) + 1) if marks is None else marks
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    header = struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(marks))
    body = struct.pack(f"<{len(lengths)}i{len(lengths)}q{len(marks)}q", *lengths, *offsets, *marks)
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + header + body)
    Path(f"{prefix}.bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return str(prefix)


class RunFile:
    """Keywords are overrides, with `__` for the dot."""

    def __init__(self, folder, model, data, training=None, parallel=None):
        self.folder, self.path = folder, folder / "run.yaml"
        sections = {
            "model": model if isinstance(model, dict) else {"model_name_or_path": str(model)},
            "parallel": parallel or {},
            "data": {"tokenized_path": str(folder / "cache")} | data,
            "training": {"lr": 1e-2, "save_steps": 0, "save_epochs": 0} | (training or {}),
        }
        self.path.write_text(yaml.safe_dump(json.loads(json.dumps(sections, default=str))))

    def flags(self, name="out", **overrides):
        overrides = {"training__output_dir": self.folder / name} | overrides
        return [word for key, own in overrides.items() for word in (f"--{key.replace('__', '.')}", str(own))]

    def load(self, name="out", **overrides):
        return load_run(self.path, self.flags(name, **overrides))

    def train(self, pool, name="out", **overrides):
        pool.run(train, self.load(name, **overrides))
        return self.column(name)

    def refusal(self, pool, name="out", **overrides):
        return pool.refusals(PlanError, train, self.load(name, **overrides))[-1]

    def column(self, name="out", key="loss"):
        rows = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return [row[key] for row in rows if key in row]


def plain_training(folder, steps, rates):
    """transformers in one process. A step is a list of (tokens, their targets), each of which runs alone."""
    model, losses = AutoModelForCausalLM.from_pretrained(folder).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01)
    for rows, rate in zip(steps, rates, strict=True):
        logits = torch.cat([model(torch.tensor([tokens])).logits[0] for tokens, _ in rows])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([n for _, own in rows for n in own]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model
