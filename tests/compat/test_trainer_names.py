"""Pins what we assume of the Trainer's and TRL's private names."""

import inspect
import re

import transformers
import trl

from fsdp_factory._base.compat import names, trainers
from fsdp_factory.integrations import ParallelTrainerMixin


def test_the_table_lists_every_private_method_that_the_mixin_overrides():
    ours = {name for part in ParallelTrainerMixin.__mro__[:-1] for name in vars(part)}
    private = {name for name in ours & set(dir(transformers.Trainer)) if re.match("_[^_]", name)}
    assert {f"Trainer.{name}" for name in private} <= set(names.table()["trainer"]["transformers.trainer"])


def test_the_mixin_overrides_what_the_trainer_has():
    ours = {
        "_engine",
        "_sharded_run",
        "_stepper",
        "_loss_owner",
        "_uses_models_loss",
        "_padding",
        "_batching",
        "_weight_of",
        "_loader_options",
        "_count_targets",
        *("_adapt_to_layout", "_count_data_ranks", "_over_data_ranks", "_stop_together", "_with_full_head"),
        *(
            "_in_our_checkpoint",
            "_averaged_reference",
            "_finish_saving",
            "_follow_auto",
            "_resumption_from",
            "_rotate",
            "_save_tokenizer",
        ),
    }
    methods = {
        name
        for part in ParallelTrainerMixin.__mro__[:-1]
        for name, value in vars(part).items()
        if callable(value) or isinstance(value, property)
    }
    assert {name for name in methods if not hasattr(transformers.Trainer, name)} == ours
    assert not any(hasattr(trl.SFTTrainer, name) for name in ours)


def test_what_trainers_call_their_parts():
    assert hasattr(transformers.PreTrainedModel, trainers.SHARDED_FLAG)
    assert hasattr(transformers.Trainer, "_defer_fsdp_gradient_reduction")
    losses = (cls.compute_loss for cls in (transformers.Trainer, trl.SFTTrainer))
    assert [f"{f.__module__}.{f.__qualname__}" for f in losses] == [trainers.TRAINER_LOSS, trainers.SFT_LOSS]
    assert all(
        f"self.{name}" in inspect.getsource(trl.SFTTrainer.compute_loss) for name in trainers.SFT_TALLIES
    )
    assert "self._prepare_dataset(" in inspect.getsource(trl.DPOTrainer.__init__)
    for function in ("create_model_from_path", "get_peft_model", "VLLMGeneration"):
        assert f" {function}(" in inspect.getsource(trl.GRPOTrainer.__init__)
    source = inspect.getsource(trl.trainer.utils.add_fused_lm_head)
    for word in (trainers.FUSED_HEAD, trainers.TRL_BALANCE_MODULE, "self.get_output_embeddings()"):
        assert word in source
