"""Trainers on tiny models. The yardstick is the stock trainer on the plain model, in one process."""

import random

import datasets
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

from fsdp_factory import ParallelEngine
from fsdp_factory.integrations import ParallelTrainer, ParallelTrainerMixin
from . import zoo
from .parity import create, full_tensors, plain_model


class ParallelSFTTrainer(ParallelTrainerMixin, trl.SFTTrainer):
    pass


class ParallelDPOTrainer(ParallelTrainerMixin, trl.DPOTrainer):
    pass


class ParallelSeq2SeqTrainer(ParallelTrainerMixin, transformers.Seq2SeqTrainer):
    pass


KINDS = {
    "trainer": (transformers.Trainer, ParallelTrainer, transformers.TrainingArguments),
    "seq2seq": (transformers.Seq2SeqTrainer, ParallelSeq2SeqTrainer, transformers.Seq2SeqTrainingArguments),
    "sft": (trl.SFTTrainer, ParallelSFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, ParallelDPOTrainer, trl.DPOConfig),
}
SETTINGS = {
    "bf16": False,
    "optim": "sgd",  # Adam would hide a wrong scale
    "learning_rate": 0.5,
    "max_grad_norm": 0.5,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(zoo.VOCAB)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def samples(kind, count, seed=0):
    draw = random.Random(seed)

    def tokens():
        return [draw.randrange(4, zoo.VOCAB) for _ in range(draw.randint(3, 9))]

    def sample():
        if kind == "dpo":
            return {key: "".join(f" w{n}" for n in tokens()) for key in ("prompt", "chosen", "rejected")}
        return {"input_ids": (ids := tokens()), "labels": ids}

    return datasets.Dataset.from_list([sample() for _ in range(count)])


def on_disk(dataset, folder):
    if torch.distributed.get_rank() == 0:
        dataset.save_to_disk(folder)
    torch.distributed.barrier()
    return datasets.load_from_disk(folder)


def build(kind, path, out, parallel=None, *, stock=False, peft_config=None, count=19, rows=4, **settings):
    """With no `parallel`, the yardstick. `rows` is a micro-batch over all data ranks."""
    stock_class, our_class, arguments = KINDS[kind]
    is_plain = parallel is None
    model = plain_model(path, peft_config) if is_plain else create(path, parallel, peft_config=peft_config)
    size = rows if is_plain else rows // ParallelEngine.of(model).dp_size
    sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    options = {"train_dataset": samples(kind, count), "eval_dataset": samples(kind, 9 if count % 2 else 8, 1)}
    if settings.get("precompute_ref_log_probs"):  # TRL's ranks share them beside the dataset's files
        options = {name: on_disk(data, out / f"{name}-{is_plain}") for name, data in options.items()}
    if settings.pop("streamed", False):
        options = {name: data.to_iterable_dataset() for name, data in options.items()}
    if kind == "seq2seq":
        settings["predict_with_generate"] = True
    if kind in ("trainer", "seq2seq"):
        options["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer())
    if kind == "dpo":
        options["ref_model"] = zoo.plain(path) if is_plain else create(path, parallel, freeze_modules="*")
    args = arguments(str(out), use_cpu=model.device.type == "cpu", **SETTINGS | sizes | settings)
    cls = stock_class if stock or is_plain else our_class
    trainer = cls(model=model, args=args, processing_class=tokenizer(), **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def history(trainer, keys=("loss", "grad_norm", "eval_loss", "num_tokens")):
    logs = trainer.state.log_history
    return {key: torch.tensor([float(log[key]) for log in logs if key in log]) for key in keys}


def weights(model):
    if hasattr(model, "_fsdp_factory_engine"):
        return full_tensors(ParallelEngine.of(model))
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def train(*args, **options):
    trainer = build(*args, **options)
    trainer.train()
    return history(trainer), weights(trainer.model)
