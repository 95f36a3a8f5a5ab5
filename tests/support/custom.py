"""Models as users write them, outside transformers."""

import shutil
import textwrap

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GenerationMixin, LlamaForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.llama.modeling_llama import LlamaMLP

from fsdp_factory import ModelRegistry
from . import zoo


class HandmadeConfig(PreTrainedConfig):
    model_type = "handmade"
    loss_style: str = "shifted"


class HandmadeBlock(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.up, self.rare, self.shared = nn.Linear(16, 16), nn.Linear(16, 16), shared
        self.gain = nn.Parameter(torch.empty(16))
        nn.init.uniform_(self.gain, 2.0, 3.0)  # nowhere but here
        self.register_buffer("offset", torch.linspace(-1, 1, 16), persistent=False)
        self.order = torch.arange(15, -1, -1)

    def forward(self, hidden, is_rare):
        hidden = hidden + self.shared(torch.tanh(self.up(hidden) * self.gain + self.offset))[..., self.order]
        return hidden + self.rare(hidden) * is_rare if is_rare.any() else hidden


BY_HAND = {
    "summed by hand": lambda losses, *_: losses.sum(),
    "by row": lambda losses, *_: losses.sum(1).mean(),
    "a mean by hand too": lambda losses, flat, targets: (
        F.cross_entropy(flat, targets) + flat[targets != -100].square().mean()
    ),
    "weighted by hand": lambda losses, _, targets: (
        (losses.flatten() * targets).sum() / targets.clamp(min=0).sum().clamp(min=1)
    ),
    "variance of rows": lambda losses, flat, targets: (
        F.cross_entropy(flat, targets) + flat.view(len(losses), -1).var(0, correction=0).mean()
    ),
    "root of a mean": lambda _, flat, targets: F.cross_entropy(flat, targets).sqrt(),
    "log of a sum": lambda losses, *_: losses.sum().log1p(),
    "mean and sum": lambda losses, flat, targets: F.cross_entropy(flat, targets) + losses.sum(),
}


@ModelRegistry.register("handmade")
class HandmadeForCausalLM(PreTrainedModel, GenerationMixin):
    """Has a scalar weight, a layer that all blocks share, and one that only some batches use."""

    config_class = HandmadeConfig
    RARE_TOKEN = 1

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(zoo.VOCAB, 16)
        shared = nn.Linear(16, 16, bias=False)
        self.stack = nn.ModuleList(HandmadeBlock(shared) for _ in range(3))
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.out = nn.Linear(16, zoo.VOCAB)
        self.post_init()

    def forward(self, input_ids, labels, attention_mask=None):
        hidden = self.embed(input_ids)
        for block in self.stack:
            hidden = block(hidden, (input_ids == self.RARE_TOKEN).unsqueeze(-1))
        logits = self.out(hidden) * self.temperature
        flat, targets = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        if self.config.loss_style == "by hand":
            loss = -flat.log_softmax(-1)[targets != -100].gather(1, targets[targets != -100, None]).mean()
        elif self.config.loss_style in BY_HAND:
            losses = -flat.log_softmax(-1).gather(1, targets.clamp(min=0)[:, None])[:, 0] * (targets != -100)
            loss = BY_HAND[self.config.loss_style](losses.view(len(labels), -1), flat, targets)
        elif self.config.loss_style == "summed":
            loss = F.cross_entropy(flat, targets, reduction="sum")
        elif self.config.loss_style == "ctc":
            lengths = (labels != -100).sum(1).clamp(max=4)
            frames = torch.full_like(lengths, logits.shape[1])
            loss = F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), input_ids.clamp(min=1), frames, lengths)
        else:
            weights = torch.linspace(0.5, 2, zoo.VOCAB) if self.config.loss_style == "weighted" else None
            loss = F.cross_entropy(flat, targets, weights)
        return CausalLMOutput(loss=loss, logits=logits)


def handmade(folder, **settings):
    torch.manual_seed(0)
    model = zoo.randomized(HandmadeForCausalLM(HandmadeConfig(**settings)))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return model


@ModelRegistry.register("with-value-head")
class LlamaWithValueHead(LlamaForCausalLM):
    """Its initialisation writes through `.data`, past the guards of transformers."""

    patched_for = None

    def __init__(self, config):
        super().__init__(config)
        self.value_head = nn.Linear(config.hidden_size, 64)
        self.post_init()

    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, nn.Linear):
            module.weight.data.normal_(std=0.5)

    @classmethod
    def register_patches(cls, model_args):
        cls.patched_for = model_args.model_id


class MixingMLP(LlamaMLP):
    """Normalises over the features that a split would divide, but in one mode only."""

    def forward(self, hidden):
        active = self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden)
        return self.down_proj(
            F.normalize(active, dim=-1) if self.training == self.config.mixes_in_training else active
        )


class ShiftingMLP(LlamaMLP):
    """Lets each token see the one before it, with no layer whose class would give that away."""

    def forward(self, hidden):
        return super().forward(hidden + 0.1 * F.pad(hidden, (0, 0, 1, -1)))


def as_remote_code(llama, folder):
    """A copy of a Llama checkpoint that comes with its own classes."""
    path = shutil.copytree(llama, folder)
    code = """
    from transformers import LlamaConfig, LlamaForCausalLM
    class FarConfig(LlamaConfig):
        model_type = "far"
    class FarForCausalLM(LlamaForCausalLM):
        config_class = FarConfig
    """
    (path / "far.py").write_text(textwrap.dedent(code))
    classes = '"auto_map": {"AutoConfig": "far.FarConfig", "AutoModelForCausalLM": "far.FarForCausalLM"}'
    text = (path / "config.json").read_text().replace('"llama"', f'"far", {classes}').replace("Llama", "Far")
    (path / "config.json").write_text(text)
    return path


@ModelRegistry.register("with-sensors")
class SensingForCausalLM(LlamaForCausalLM):
    """Has a tower for an input with a name of its own, and runs it once for each reading."""

    def __init__(self, config):
        super().__init__(config)
        self.tower = nn.ModuleList(LlamaMLP(config) for _ in range(2))
        self.post_init()

    def forward(self, input_ids, readings=(), **kwargs):
        embedded = self.model.embed_tokens(input_ids)
        for reading in readings:
            for block in self.tower:
                reading = block(reading)
            embedded = embedded + reading
        return super().forward(inputs_embeds=embedded, **kwargs)


@ModelRegistry.register("penalized")
class PenalizedLlama(LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, labels=labels, **options)
        if labels is not None:
            output.loss = output.loss + 0.01 * sum(weight.square().sum() for weight in self.parameters())
        return output


@ModelRegistry.register("by-row")
class LlamaByRow(LlamaForCausalLM):
    def forward(self, input_ids, labels, **options):
        logits = super().forward(input_ids, **options).logits.float()
        total = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum")
        return CausalLMOutput(loss=total / len(labels))
