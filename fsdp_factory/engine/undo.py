"""Taking the passes off a model again, to copy it or to give it another adapter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from fsdp_factory._base.chain import existing_chain
from fsdp_factory._base.compat.torch_autograd import CALL_SLOT, hook_tables, source_of
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.copies import restored
from fsdp_factory.models.structure import map_parameters, unrounded_meta

_OF_PASSES = ("torch.distributed", *(f"fsdp_factory.{own}" for own in ("_base", "features", "parallel")))
"""Where their hooks come from."""


class Changes:
    """What the passes do to a model's modules, from its construction until `close`."""

    def __init__(self, outer: nn.Module) -> None:
        self._outer, self._modules = outer, {module: _Before(module) for module in outer.modules()}

    def close(self) -> None:
        for before in self._modules.values():
            before.close()

    def undo(self) -> Callable[[], None]:
        """Leaves the parameters on meta. Returns what puts back the hooks and forwards that came since."""
        root = inner_model(self._outer)
        later = [own for module, before in self._modules.items() for own in before.undo(module is root)]
        map_parameters(self._outer, unrounded_meta)

        def put_back() -> None:
            for table, key, value in later:
                table[key] = value

        return put_back

    @contextmanager
    def undone(self) -> Iterator[None]:
        with restored(self._outer):
            self.undo()
            yield

    def require_unwrapped(self) -> None:
        """Someone else's wrapper would go on calling the passes that it found."""
        for name, module in inner_model(self._outer).named_modules():
            if wrapped := module in self._modules and self._modules[module].wrapped_since(not name):
                raise PlanError(
                    f"{name or 'the model'} got another {wrapped} after create, which would bypass the new "
                    "adapter's splits. Add or delete adapters first, or use a hook."
                )


class _Before:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._class, self._attributes = module, type(module), dict(vars(module))
        self._hook_ids = {key for table in hook_tables(module) for key in table}
        self._chain = (own := existing_chain(module)) and own.snapshot()
        self._changed: dict[str, Any] = {}

    def close(self) -> None:
        now, before = vars(self._module), self._attributes
        self._changed = {n: now.get(n) for n in {*now, *before} if now.get(n) is not before.get(n)}

    def wrapped_since(self, is_root: bool) -> str | None:
        now, own = vars(self._module), existing_chain(self._module)
        if own and not is_root and now.get("forward") is not own.installed:
            return "forward"
        return (
            "generate"
            if now.get("generate") is not self._changed.get("generate", now.get("generate"))
            else None
        )

    def undo(self, is_root: bool) -> list[tuple[dict[Any, Any], Any, Any]]:
        """Settings that were changed since, such as a dropout's rate, stay as they are."""
        module, now, later = self._module, vars(self._module), list[Any]()
        for table in hook_tables(module):
            for key in [key for key in table if key not in self._hook_ids]:
                if not (source := source_of(table[key])).startswith(
                    "transformers"
                ):  # it notes that it has them
                    hook = table.pop(key)
                    later += [(table, key, hook)] * (not source.startswith(_OF_PASSES))
        ours = {*self._changed, CALL_SLOT, *(name for name in now if name.startswith("_fsdp_factory"))}
        if own := existing_chain(module):
            ours.add("forward")
            if (
                is_root and now.get("forward") is not own.installed
            ):  # a trainer's, which calls the latest chain
                later.append((now, "forward", now["forward"]))
        for name in now.keys() - self._attributes.keys() - ours:
            if name.endswith("_forward") or any(tensor.grad_fn for tensor in tensors_in(now[name])):
                later.append((now, name, now.pop(name)))
        for name in ours:
            now.pop(name, None)
        now.update({name: self._attributes[name] for name in self._attributes.keys() & ours})
        module.__class__ = self._class
        if self._chain:
            self._chain()
        return later
