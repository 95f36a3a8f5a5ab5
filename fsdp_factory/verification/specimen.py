"""The model that is verified: what the ranks create, and the same as plain transformers loads it."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from .._compat.hf_models import extra_files
from ..checkpoint.hub import ModelSource
from ..config.arguments import ModelArguments
from ..errors import PlanError, abridge
from ..models.adapters.inject import adapt
from ..models.adapters.wrappers import inner_model
from ..models.loader import ModelLoader, build_skeleton
from ..models.noise import silence_noise
from ..models.structure import tensor_at
from .batches import MakeBatch
from .miniature import build_miniature


@dataclass(frozen=True)
class Specimen:
    args: ModelArguments
    skeleton: PreTrainedModel
    """For its class and config."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def shrunk(
        cls,
        args: ModelArguments,
        real: PreTrainedModel,
        ways: tuple[int, int],
        make_batch: MakeBatch | None,
        folder: Path,
    ) -> "Specimen":
        """`ways` are the sizes of tensor and expert parallelism."""
        model = build_miniature(real, *ways, make_batch)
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

    def with_random_adapter(self, folder: Path) -> "Specimen":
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
