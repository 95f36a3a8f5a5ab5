"""TRL's trainers compute their own loss from the output layer's weight, which they expect to be whole."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..errors import PlanError
from ..parallel.layout import Layout
from ..parallel.mesh import Mesh
from ..scoped import overridden


class WholeHead:
    """Stands in for `get_output_embeddings` during a pass. Gradients find their way back to the shards."""

    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._layer: Any = model.get_output_embeddings()
        self._layout, self._peers = layout, mesh.peers(layout.sizes.dense)
        self._name = next((name for name, module in model.named_modules() if module is self._layer), None)

    def __call__(self) -> nn.Module:
        layer, head = self._layer, nn.Module()
        tensors = {
            name: tensor for name in ("weight", "bias") if (tensor := getattr(layer, name)) is not None
        }
        if self._name in self._layout.units:
            # Only a call of a unit gathers it, and has its gradients reduced.
            with overridden(
                layer, "forward", lambda: {name: getattr(layer, name).clone() for name in tensors}
            ):
                tensors = layer()
        if isinstance(tensors["weight"], DTensor):
            raise PlanError(f"TRL reads {self._name} directly. In fsdp_modules, name nothing around it.")
        vars(head).update({"bias": None} | {name: self._whole(tensor) for name, tensor in tensors.items()})
        return head

    def _whole(self, tensor: Tensor) -> Tensor:
        is_split = self._name in self._layout.tensor.gathered
        return self._peers.gather(tensor, 0, self._layer.out_features) if is_split else tensor
