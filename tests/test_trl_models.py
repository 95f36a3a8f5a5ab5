"""TRL's trainers with names, adapters, references and vLLM, beside the stock ones in one process."""

import contextlib
import shutil
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers
import trl
from trl.generation import vllm_generation

from fsdp_factory import ParallelEngine, PlanError
from fsdp_factory.integrations import ParallelTrainer, ParallelTrainerMixin
from .support import trainers, zoo
from .support.parity import assert_tensors_close, create
from .test_trl import CP, TP, rows_of

LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
SAMPLED = {
    "num_generations": 2,
    "max_completion_length": 4,
    "learning_rate": 0.05,
    "beta": 0.5,
    "use_vllm": True,
}
SETTINGS = {
    "GRPO": SAMPLED,
    "RLOO": SAMPLED,
    "KTO": {"loss_type": "apo_zero_unpaired", "train_sampling_strategy": "sequential"},
}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5}


class PlainSampler:
    """Stands in for vLLM's engine and for the client of its server: a plain model that decodes greedily."""

    def __init__(self, path):
        self.model, self.loaded = zoo.plain(path).eval(), []
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))
        self.reset_prefix_cache = self.init_communicator = mock.Mock()
        self.get_server_info = lambda: {"model_config": mock.MagicMock(logprobs_mode="processed_logprobs")}
        for parameter in self.model.parameters():
            parameter.detach().fill_(torch.nan)

    def load_weights(self, named):
        for name, tensor in named:
            assert type(tensor) is torch.Tensor
            assert tensor.shape == self.model.get_parameter(name).shape
            self.model.get_parameter(name).detach().copy_(tensor)

    def update_named_params(self, _, named):
        self.load_weights(named)

    @torch.no_grad()
    def _complete(self, prompt, turn):
        """A group's completions differ by a rule, as samples would."""
        tokens, logprobs = list(prompt), []
        for _ in range(4):
            best = self.model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).topk(2)
            tokens.append(int(best.indices[turn % 2]))
            logprobs.append(float(best.values[turn % 2]))
        return tokens[len(prompt) :], logprobs

    def generate(self, prompts, sampling_params=None, n=1, **_):
        if sampling_params is None:
            ids, logprobs = zip(
                *(self._complete(own, turn) for own in prompts for turn in range(n)), strict=True
            )
            return {
                "prompt_ids": prompts,
                "completion_ids": list(ids),
                "logprobs": [[[v] for v in own] for own in logprobs],
            }
        results = []
        for turn, own in enumerate(prompts):
            ids, values = self._complete(own["prompt_token_ids"], turn)
            logprobs = [{i: SimpleNamespace(logprob=v, rank=1)} for i, v in zip(ids, values, strict=True)]
            outputs = [SimpleNamespace(token_ids=ids, logprobs=logprobs)]
            results.append(SimpleNamespace(prompt_token_ids=own["prompt_token_ids"], outputs=outputs))
        return results


@contextlib.contextmanager
def sampling(path):
    with (
        mock.patch.dict("os.environ"),
        mock.patch.multiple(
            vllm_generation,
            create=True,
            is_vllm_available=lambda min_version=None: min_version is None,
            LLM=lambda **_: PlainSampler(path),
            VLLMClient=lambda **_: PlainSampler(path),
            SamplingParams=dict,
        ),
    ):
        yield


def _model(path, parallel, given):
    if given == "name":
        return {"model": str(path)} | ({} if parallel is None else {"parallel_args": parallel})
    if parallel is not None:
        return {"model": create(path, parallel, peft_config=LORA if given == "adapted" else None)}
    model = zoo.plain(path)
    torch.manual_seed(42)
    return {"model": peft.get_peft_model(model, peft.LoraConfig(**LORA)) if given == "adapted" else model}


def _trainer(kind, path, out, parallel, given, has_adapter, settings):
    options = _model(path, parallel, given)
    if has_adapter:
        options["peft_config"] = peft.LoraConfig(
            **LORA | {"task_type": "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"}
        )
    if kind in ("GRPO", "RLOO"):
        options["reward_funcs"] = lambda completion_ids, **_: [float(sum(own) % 7) for own in completion_ids]
    size = 4 if parallel is None else 2
    settings = trainers.SETTINGS | SETTINGS.get(kind, {}) | {"per_device_train_batch_size": size} | settings
    cls = getattr(trl, f"{kind}Trainer")
    cls = cls if parallel is None else type("Mine", (ParallelTrainerMixin, cls), {})
    data = (
        trainers.samples(kind.lower(), 16)
        if kind in ("DPO", "SFT")
        else rows_of(kind, 8 if kind in ("GRPO", "RLOO") else 16)
    )
    args = getattr(trl, f"{kind}Config")(str(out), use_cpu=True, **settings)
    trainer = cls(args=args, processing_class=trainers.tokenizer(), train_dataset=data, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _train(kind, path, *options):
    with sampling(path):
        trainer = _trainer(kind, path, *options)
        trainer.train()
    reference = getattr(trainer, "ref_model", None)
    assert reference is None or hasattr(reference, "_fsdp_factory_engine") == hasattr(
        trainer.model, "_fsdp_factory_engine"
    )
    return trainers.history(trainer, ("loss", "grad_norm", "kl")), trainers.weights(trainer.model)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("kind", "family", "parallel", "given", "has_adapter", "settings"),
    [
        ("SFT", "llama", TP, "name", True, {}),
        ("DPO", "qwen3", CP, "name", False, SYNCED | {"model_init_kwargs": {"rms_norm_eps": 0.1}}),
        ("DPO", "llama", TP, "adapted", False, {}),
        ("KTO", "qwen3", TP, "model", True, {}),
        ("GRPO", "phi3", TP, "name", False, SYNCED),
        (
            "GRPO",
            "qwen3_moe",
            TP | {"ep_size": 2},
            "model",
            True,
            {"vllm_mode": "server", "router_aux_loss_coef": 0.0},
        ),
        ("RLOO", "llama", CP, "adapted", False, {}),
    ],
    ids=str,
)
def test_it_trains_as_the_stock_trainer_does(
    ranks, checkpoint, tmp_path, kind, family, parallel, given, has_adapter, settings
):
    path = checkpoint(family, **{"output_router_logits": False} if "moe" in family else {})
    ((history, weights),) = ranks(1).run(_train, kind, path, tmp_path, None, given, has_adapter, settings)
    assert len(history["loss"]) > 1
    assert (history["grad_norm"] > 1e-3).all()
    for own_history, own_weights in ranks(4).run(
        _train, kind, path, tmp_path, parallel, given, has_adapter, settings
    ):
        torch.testing.assert_close(own_history, history, rtol=1e-4, atol=1e-5)
        assert_tensors_close(own_weights, weights)


def _references(path, out):
    """In bf16, and after the model's files are gone."""
    found, overrides = [], {"config_overrides": {"num_hidden_layers": 1, "layer_types": ["full_attention"]}}
    models = [create(path, {"param_dtype": "bf16"}, **overrides) for _ in range(3)]
    own = create(path, {"param_dtype": "bf16"}, **overrides, freeze_modules="*")
    torch.distributed.barrier()
    shutil.rmtree(path, ignore_errors=True)
    for model, reference, settings in zip(models, (None, None, own), ({}, SYNCED, SYNCED), strict=True):
        args = trl.DPOConfig(str(out), use_cpu=True, **trainers.SETTINGS | settings)
        options = {"processing_class": trainers.tokenizer(), "train_dataset": trainers.samples("dpo", 4)}
        trainer = trainers.ParallelDPOTrainer(model, reference, args, **options)
        trainer.train()
        assert trainer.state.log_history[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
        found.append({parameter.dtype for parameter in trainer.ref_model.parameters()})
    return found


def test_a_reference_is_the_model_in_memory_and_in_fp32_if_it_is_averaged(ranks, checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    assert ranks(2).run(_references, path, tmp_path)[0] == [
        {torch.bfloat16},
        {torch.float32},
        {torch.float32},
    ]


def _resumed(path, out):
    settings = SYNCED | {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 1}
    runs = [_trainer("DPO", path, out, {}, "name", False, settings) for _ in range(2)]
    runs[0].train()
    runs[1].train(out / "checkpoint-2")
    return [trainers.weights(own.model) for own in runs]


def test_an_averaged_reference_is_resumed(ranks, checkpoint, tmp_path):
    straight, resumed = ranks(2).run(_resumed, checkpoint("qwen3"), tmp_path)[0]
    assert_tensors_close(resumed, straight)


def _by_name(path, out):
    args = transformers.TrainingArguments(str(out), use_cpu=True)
    with pytest.raises(PlanError, match="given by its name"):
        ParallelTrainer(create(path), args, parallel_args=TP)
    reward = _trainer("Reward", path, out, TP, "name", True, {"model_init_kwargs": {"dtype": "bfloat16"}})
    reward.train()
    plan = ParallelEngine.of(reward.model).config
    assert (plan.tensor_parallel_size, plan.fsdp_plan.param_dtype, reward.model.num_labels) == (2, "bf16", 1)
    return ParallelEngine.of(ParallelTrainer(path, args, parallel_args=TP).model).dp_size


def test_other_trainers_take_a_name_too(ranks, checkpoint, tmp_path):
    assert ranks(2).run(_by_name, checkpoint("qwen3"), tmp_path) == [1, 1]
