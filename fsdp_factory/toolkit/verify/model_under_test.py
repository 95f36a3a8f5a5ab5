"""The model that is verified: as a rule a tiny one of the same make as the user's, with random weights."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fsdp_factory._base.compat import hf_models
from fsdp_factory._base.compat.hf_models import ORIGIN_KEY, extra_files
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.models.adapters.inject import adapt
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.initialize import construct_on_meta
from fsdp_factory.models.loader import ModelLoader, build_skeleton
from fsdp_factory.models.structure import find_blocks, silence_noise, tensor_at
from .batches import Inputs, MakeBatch
from .shrinking import Settings, ShrinkTarget, layer_kinds, shrink

_DEEPEST_TRIED = 24
_MOST_PARAMETERS = 300_000_000
_WITH_A_CHECKPOINT = (ORIGIN_KEY, "dtype", "quantization_config", "transformers_weights")


def build_tiny_model(
    original: PreTrainedModel, tp: int, ep: int, make_batch: MakeBatch | None = None, layers: int = 0
) -> PreTrainedModel:
    """The smallest that plain transformers trains."""
    settings = {n: value for n, value in original.config.to_dict().items() if n not in _WITH_A_CHECKPOINT}
    failures: list[Exception] = []
    for width in (8, 32, 128, None):
        for config in _by_depth(original, settings, ShrinkTarget(layers, tp, ep, width), failures):
            try:
                model = _randomized(hf_models.construct(type(original), config))
                Inputs(model, make_batch).check()
                return model
            except PlanError:
                raise
            except Exception as error:
                failures.append(error)
    cause = f"{type(failures[-1]).__name__}: {failures[-1]}" if failures else "it stays too large"
    raise PlanError(
        f"no small {type(original).__name__} could be made that plain transformers trains ({cause}). "
        "If a setting is the cause, give it in config_overrides; if the inputs are, give make_batch; if the "
        "small sizes are, use --full."
    ) from (failures[-1] if failures else None)


def _by_depth(
    original: PreTrainedModel, settings: Settings, target: ShrinkTarget, failures: list[Exception]
) -> Iterator[PreTrainedConfig]:
    """The shallowest config that has every kind of layer, and then the one with all layers."""
    listed, wanted, has_shallow = layer_kinds(settings), _kinds_of_block(original), False
    least = max([2, target.layers, *(listed.index(kind) + 1 for kind in listed)])
    most = max(len(listed), least)
    for depth in (*range(least, min(most, _DEEPEST_TRIED)), most):
        if has_shallow and depth < most:
            continue
        try:
            small = copy.deepcopy(shrink(settings, replace(target, layers=depth)))
            skeleton = construct_on_meta(type(original), type(original.config).from_dict(small))
        except Exception as error:
            failures.append(error)
            continue
        if sum(parameter.numel() for parameter in skeleton.parameters()) > _MOST_PARAMETERS:
            return
        if depth == most or wanted <= _kinds_of_block(skeleton):
            has_shallow = True
            yield skeleton.config


def _kinds_of_block(model: nn.Module) -> set[Any]:
    return {
        tuple(
            (name, type(module), *((k, v) for k, v in vars(module).items() if isinstance(v, bool | None)))
            for name, module in model.get_submodule(block).named_modules()
            if not name.rpartition(".")[2].isdigit() and "experts." not in name
        )
        for block in find_blocks(model)
    }


@torch.no_grad()
def _randomized(model: PreTrainedModel) -> PreTrainedModel:
    """No tensor keeps a constant default, behind which one that was not loaded could hide."""
    stored = model.state_dict().keys()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            if sum(size > 1 for size in parameter.shape) > 1:
                spread = 0.5 / max(parameter.shape[1:]) ** 0.5
            else:  # full gains, or much noise on a small one, make a deep random model amplify rounding
                parameter.mul_(0.5)
                spread = 0.1 * min(float(parameter.abs().mean()) or 1, 1)
            parameter.add_(torch.randn_like(parameter), alpha=spread)
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point() and buffer.unique().numel() == 1:
            buffer.add_(torch.rand_like(buffer), alpha=0.05)
    return model


@dataclass(frozen=True)
class ModelUnderTest:
    args: ModelArguments
    skeleton: PreTrainedModel
    """For its class and config."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def shrunk(
        cls,
        args: ModelArguments,
        real: PreTrainedModel,
        degree: tuple[int, int],
        make_batch: MakeBatch | None,
        folder: Path,
        stages: int = 1,
    ) -> "ModelUnderTest":
        """`degree` is that of TP and that of EP."""
        model = build_tiny_model(real, *degree, make_batch, stages)
        silence_noise(model)
        if model.can_generate():  # odd sampling settings would not be saved
            model.generation_config = type(model.generation_config)()
        model.save_pretrained(folder)
        changes: dict[str, Any] = {"model_name_or_path": str(folder), "config_overrides": {}}
        if args.vocab_size:  # so that there are new rows
            changes["vocab_size"] = model.config.get_text_config().vocab_size + 5
        small, size = args.model_copy(update=changes), sum(p.numel() for p in real.parameters())
        weights = "weights from the seed" if args.train_from_scratch else "random weights"
        skeleton = build_skeleton(small, ModelSource(small), type(real))
        return cls(small, skeleton, [f"Shrunk from {size:,} parameters, with {weights}."])

    def with_random_adapter(self, folder: Path) -> "ModelUnderTest":
        """A new LoRA's second factors are zero, and then so are the gradients of its first."""
        outer = adapt(self._loaded(), self.args)
        with torch.no_grad():
            for parameter in outer.parameters():
                if parameter.requires_grad and parameter.unique().numel() == 1:
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
        outer.save_pretrained(folder, save_embedding_layers=False)
        return replace(self, args=self.args.model_copy(update={"peft_config": str(folder)}))

    def plain(self) -> Any:
        return self._adapted(self._loaded(), self.args.peft_config)

    def exported(self, folder: Path) -> PreTrainedModel:
        if self.args.peft_config is not None:
            return inner_model(self._adapted(self._loaded(), folder))
        model, absent = self._from_pretrained(folder)
        for name in absent:
            tensor_at(model, name).detach().fill_(torch.nan)
        return model

    def _adapted(self, model: PreTrainedModel, adapter: Any) -> Any:
        if adapter is not None:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
        silence_noise(inner_model(model))
        adapt(inner_model(model), self.args.model_copy(update={"peft_config": None}))  # which freezes
        return model

    def _loaded(self) -> PreTrainedModel:
        """Weights that the checkpoint lacks are drawn from the seed, as in a run with one rank."""
        bare = self.args.model_copy(update={"peft_config": None, "freeze_modules": None})
        if bare.train_from_scratch:
            return ModelLoader(bare).create_model()[0]
        folder = ModelSource(bare).fetch_weights(extra_files(self.skeleton.config))
        model, absent = self._from_pretrained(folder, config=copy.deepcopy(self.skeleton.config))
        if absent:
            drawn, _ = ModelLoader(bare).create_model()
            for name in absent:
                tensor_at(model, name).detach().copy_(tensor_at(drawn, name).detach())
            if (note := f"New, from the seed: {abridge(sorted(absent))}.") not in self.notes:
                self.notes.append(note)
        return model

    def _from_pretrained(self, folder: Path, **options: Any) -> tuple[PreTrainedModel, set[str]]:
        """With the tensors that it found no values for."""
        if self.args.attn_implementation:
            options["attn_implementation"] = self.args.attn_implementation
        try:
            model, report = type(self.skeleton).from_pretrained(
                folder, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True, **options
            )
        except Exception as error:
            raise PlanError(
                f"plain transformers cannot load the model ({type(error).__name__}: {error}), "
                "so there is nothing to compare with."
            ) from error
        return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
