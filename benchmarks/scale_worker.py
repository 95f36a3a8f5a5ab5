"""`create` from scratch, as one of 1,024 ranks whose peers are not there. Writes its seconds as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch._dynamo  # noqa: F401
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from fsdp_factory import ModelFactory

RANKS = 1024
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "architectures": [LlamaForCausalLM.__name__],
}


def main() -> None:
    layers, tp_size, output = sys.argv[1:]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(num_hidden_layers=int(layers), **LLAMA_70B).save_pretrained(folder)
        start = time.perf_counter()
        ModelFactory.create(
            {"model_name_or_path": folder, "train_from_scratch": True}, {"tp_size": int(tp_size)}
        )
        Path(output).write_text(json.dumps(time.perf_counter() - start))


if __name__ == "__main__":
    main()
