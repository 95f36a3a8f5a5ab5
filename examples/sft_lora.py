"""Trains a LoRA adapter with TRL's SFTTrainer. Run it again after an interruption, and it goes on.

    torchrun --standalone --nproc-per-node 2 examples/sft_lora.py --stop-after 4
    torchrun --standalone --nproc-per-node 2 examples/sft_lora.py --parallel.cp_size 2

The second run may have other ranks and sizes. It ends by writing the adapter, and the model merged with it.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from finetune import positive, sample_from
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from fsdp_factory import ModelFactory, ParallelEngine, PlanError, load_arguments, read_samples
from fsdp_factory.integrations import ParallelTrainerMixin

DEFAULTS = [
    *("--model.model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("--model.peft_config.task_type", "CAUSAL_LM"),
    *("--model.peft_config.target_modules", "all-linear"),
    *("--model.peft_config.lora_alpha", "32"),
]
ROWS = 6
"""In one step, over all ranks."""


class ParallelSFTTrainer(ParallelTrainerMixin, SFTTrainer):
    pass


class Interruption(TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self._step = step

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self._step:
            sys.exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=Path("out-lora"))
    parser.add_argument("--steps", type=positive, default=12)
    parser.add_argument("--stop-after", type=positive, help="end abruptly after this step")
    flags, overrides = parser.parse_known_args()

    model = ModelFactory.create(*load_arguments(None, DEFAULTS + overrides))
    engine = ParallelEngine.of(model)
    samples = read_samples(Path(__file__).with_name("lighthouse.jsonl"))
    chats = [{"prompt": own.messages[:-1], "completion": own.messages[-1:]} for own in samples]
    config = SFTConfig(
        str(flags.output),
        max_steps=flags.steps,
        per_device_train_batch_size=max(ROWS // engine.dp_size, 1),
        learning_rate=2e-3,
        logging_steps=1,
        save_steps=2,
        save_total_limit=2,
        use_cpu=engine.device.type == "cpu",
        bf16=False,  # param_dtype sets the precision
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
    )
    trainer = ParallelSFTTrainer(
        model, config, train_dataset=Dataset.from_list(chats), callbacks=[Interruption(flags.stop_after)]
    )
    trainer.train(resume_from_checkpoint=any(flags.output.glob("*/checkpoint.json")))

    trainer.save_model(str(flags.output / "adapter"))
    model.save_pretrained(flags.output / "merged", merge=True)
    if trainer.is_world_process_zero():
        trainer.processing_class.save_pretrained(flags.output / "merged")
        sample_from(flags.output / "merged", samples[0])


if __name__ == "__main__":
    try:
        main()
    except PlanError as error:
        sys.exit(f"error: {error}")
