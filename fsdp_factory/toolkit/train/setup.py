"""A run file against its model and its tokenizer, before any weight is read."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, Problems, shorten, show
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_small
from fsdp_factory.config.run import RunArguments
from fsdp_factory.models.adapters.inject import adapters_by_name, settings_of
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.training.data.encoding import RunCollator

DEFAULT_CUTOFF = 2048

_EMPTY = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
_NAMED_TEMPLATES = {
    "qwen3": (
        "<|im_start|>",
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor "
        "%}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    ),
    "gpt": (
        "<|start|>",
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif "
        "%}"
        "<|message|>{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    ),
}
"""By MindSpeed-LLM's name, a token by which that format is known, and a template for its plain turns."""


@dataclass(frozen=True)
class Setup:
    arguments: RunArguments
    """With what the model and the tokenizer settle."""
    source: ModelSource
    collator: RunCollator
    vocabulary: int
    positions: int | None
    """The longest row that the model is meant for."""
    has_position_table: bool

    @property
    def cutoff(self) -> int:
        assert self.collator.max_length is not None
        return self.collator.max_length

    def check_length(self, longest: int) -> None:
        if self.positions and longest > self.positions:
            excess = f"rows have up to {longest:,} tokens, and the model has {self.positions:,} positions"
            if self.has_position_table:
                raise PlanError(f"{excess}. Set data.cutoff_len to that.")
            log.warning(f"The {excess}.")


def set_up(run: RunArguments, date: datetime.date) -> Setup:
    model = build_skeleton(run.model, source := ModelSource(run.model))
    config, tokenizer = model.config.get_text_config(), _tokenizer(run, source)
    Problems(_unsupported(run, model)).raise_if_any()
    _add_tokens(run, tokenizer, model)
    positions = getattr(config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 1 else None
    data = run.data.model_copy(
        update={"cutoff_len": run.data.cutoff_len or min(DEFAULT_CUTOFF, positions or 2**64)}
    )
    vocabulary = model.get_input_embeddings().weight.shape[0]

    settled: dict[str, Any] = {"seed": run.training.seed} if "seed" not in run.model.model_fields_set else {}
    if (data.packs and run.training.stage == "sft") or data.reset_attention_mask:
        settled["pack"] = True
    own = run.tokenizer
    if (own.add_tokens or own.add_special_tokens or own.resize_vocab) and len(tokenizer) > vocabulary:
        if run.model.vocab_size:
            raise PlanError(
                f"vocab_size={vocabulary} has no room for the tokenizer's {len(tokenizer):,} tokens."
            )
        settled["vocab_size"] = vocabulary = len(tokenizer)
    if (weight := run.training.router_aux_loss_coef) is not None and hasattr(config, "router_aux_loss_coef"):
        balance = {"output_router_logits": weight > 0} | ({"router_aux_loss_coef": weight} if weight else {})
        settled["config_overrides"] = run.model.config_overrides | balance

    collator = RunCollator(
        tokenizer,
        data.cutoff_len,
        chat_template=None if run.training.stage == "pt" else _template(run, tokenizer),
        train_on_prompt=data.train_on_prompt,
        mask_history=data.mask_history or run.training.stage == "dpo",
        default_system=data.default_system,
        enable_thinking=data.enable_thinking,
        stop_tokens=[
            tokenizer.decode([own]) for own in _stops(model) if own in tokenizer.added_tokens_decoder
        ],
        date=date,
    )
    tables = (own for own in model.modules() if isinstance(own, nn.Embedding))
    has_table = any(
        0 <= own.num_embeddings - (positions or 0) <= 2 and own.num_embeddings != vocabulary for own in tables
    )
    arguments = run._replace(model=run.model.model_copy(update=settled), data=data)
    return Setup(arguments, source, collator, vocabulary, positions, has_table)


def _stops(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def _unsupported(run: RunArguments, model: PreTrainedModel) -> list[str]:
    config, training, name = model.config.get_text_config(), run.training, type(model).__name__
    checks = [
        (
            not model.can_generate() or model.config.is_encoder_decoder,
            f"train is for causal language models, and this is a {name}. Set model.task to causal-lm, or use "
            "a Trainer.",
        ),
        (
            training.indexer_loss_coeff and getattr(config, "index_topk", None),
            f"indexer_loss_coeff={training.indexer_loss_coeff} asks for the loss of the sparse attention's "
            f"indexer, which transformers' {name} does not have. To train all but the indexer, pass "
            "--training.indexer_loss_coeff 0.",
        ),
        (
            training.mtp_loss_scaling_factor and getattr(config, "num_nextn_predict_layers", None),
            f"mtp_loss_scaling_factor={training.mtp_loss_scaling_factor} asks for multi-token prediction, "
            f"whose heads transformers' {name} does not have. To train without, set it to 0.",
        ),
        (
            training.router_aux_loss_coef and not hasattr(config, "router_aux_loss_coef"),
            f"router_aux_loss_coef={training.router_aux_loss_coef} asks for a balance loss, which {name} "
            "does not have. Set it to 0.",
        ),
    ]
    return [text for is_wrong, text in checks if is_wrong]


def _tokenizer(run: RunArguments, source: ModelSource) -> Any:
    own, options = run.tokenizer, source.hub_options
    name = source.name
    if own.tokenizer_name_or_path:
        name, options = str(Path(own.tokenizer_name_or_path).expanduser()), options | {"revision": "main"}
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            trust_remote_code=run.model.trust_remote_code,
            **options | ({"split_special_tokens": True} if own.split_special_tokens else {}),
        )
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # made from the model's type alone
            raise ValueError("it has no tokenizer's files")
    except Exception as error:
        raise PlanError(
            f"no tokenizer can be read from {name} ({shorten(' '.join(str(error).split()), 200)}). Name a "
            "folder or a Hub id as model.tokenizer_name_or_path."
        ) from None
    return tokenizer


def _add_tokens(run: RunArguments, tokenizer: Any, model: PreTrainedModel) -> None:
    own, before = run.tokenizer, len(tokenizer)
    tokenizer.add_tokens(own.add_tokens or [])
    tokenizer.add_tokens(own.add_special_tokens or [], special_tokens=True)
    if len(tokenizer) == before or run.model.peft_config is None:
        return
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in layers]
    adapters = adapters_by_name(run.model.peft_config).values()
    if not any(_trains_embeddings(settings_of(given), names[0]) for given in adapters):
        raise PlanError(
            "the new tokens could not be learnt, since peft_config leaves the embeddings frozen. Add to it "
            f"modules_to_save: [{', '.join(names)}]."
        )


def _trains_embeddings(settings: Mapping[str, Any], name: str) -> bool:
    chosen = (str(settings.get(field)) for field in ("modules_to_save", "target_modules"))
    return bool(settings.get("trainable_token_indices")) or any(name in own for own in chosen)


def _template(run: RunArguments, tokenizer: Any) -> str | None:
    """None for the tokenizer's own."""
    name, source = run.data.template or "", None
    if name.lower() == "empty":
        source = _EMPTY
    elif name.lower() in _NAMED_TEMPLATES:
        token, plain = _NAMED_TEMPLATES[name.lower()]
        if not tokenizer.chat_template:
            source = plain
        elif token not in str(tokenizer.chat_template):
            log.warning(f"The tokenizer's own chat template is used, and is not in the format of {name!r}.")
    elif (path := Path(name).expanduser()).is_file():
        source = read_small(path, limits.CONFIG_BYTES).decode("utf-8-sig", "replace").replace("\r\n", "\n")
        if not source.strip():
            raise PlanError(
                f"template={show(name)} is an empty file. Write a Jinja template, or leave it out."
            )
    elif name:
        raise PlanError(
            f"template={show(name)} is no file, and none of empty, gpt and qwen3. Leave it out, and the "
            "tokenizer's own chat template is used."
        )
    used = source or str(tokenizer.chat_template or "")
    if run.data.tool_format and "<tool_call>" not in used:
        raise PlanError("tool_format='qwen', and the chat template does not write calls so. Leave it out.")
    if run.tokenizer.split_special_tokens and used not in ("", _EMPTY):
        raise PlanError("split_special_tokens would split the chat template's own tokens. Leave it out.")
    return source


def export_settings(setup: Setup, model: Any) -> None:
    """So that the saved model is prompted as it was trained, and stops where it has learnt to."""
    collator, tokenizer = setup.collator, setup.collator.tokenizer
    if setup.arguments.training.stage == "pt":
        return
    tokenizer.chat_template = collator.template_to_save()
    stops = _stops(model)
    if (end := tokenizer.get_added_vocab().get(collator.end_token)) not in (None, *stops):
        model.generation_config.eos_token_id = [*stops, end]
