"""A weight that was gathered in 8 bits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import log
from .._compat.torch_internals import DispatchingTensor, map_tensors
from .scaling import Quantized, Scaling


class GatheredWeight(DispatchingTensor):
    """Has the weight's shape and dtype, and takes its gradient, but holds only quantized copies.

    Code that was not foreseen to read it as a tensor gets the values of a copy.
    """

    copies: dict[Scaling, Quantized]
    """Filled at each gather, and emptied when the weight is resharded."""

    def copy_in(self, scaling: Scaling) -> Quantized:
        if scaling in self.copies:
            return self.copies[scaling]
        # To gather now could hang, since other ranks may not be running this layer.
        log.warning_once(
            "A layer ran in a pass that its weight was not gathered for, as under a checkpoint of your own, "
            "so the weight is rounded twice. Set fsdp_low_precision_all_gather_mode='all'."
        )
        return scaling.quantize(self._restored())

    def _restored(self) -> Tensor:
        if not self.copies:
            raise RuntimeError("this weight was read after it had been resharded.")
        return next(iter(self.copies.values())).restored().to(self.dtype).contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            twin = cls(args[0].shape, args[0].dtype, args[0].device)
            twin.copies = args[0].copies
            return twin
        if func is torch.ops.aten.zeros_like.default:  # the gradient of an unused weight
            return torch.zeros(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        log.warning_once(
            "A weight that was gathered in 8 bits was read outside its layer, and gave its rounded values. "
            "Put the layer in quant_ignored_modules, or set enable_fsdp_low_precision_all_gather=False."
        )
        args, kwargs = map_tensors(
            lambda own: cls._restored(own) if isinstance(own, cls) else own, (args, kwargs)
        )
        return func(*args, **kwargs or {})
