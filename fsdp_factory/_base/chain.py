"""The forward chain: what the passes make of a module's `forward`, by name and in one order.

A module has one implementation, and wrappers around it. All of it runs inside the module's hooks and FSDP's.
The module's name, signature and parameters stay as they are.

[Note: someone else's forward]
One that the module had before its chain is the implementation, and no pass may replace it. One that a feature
sets takes the place `FOREIGN`: what it calls is the rest of the chain, and TP all-gathers around it, so it
sees full tensors. One that is set after `create` is outermost, as in any model, except on the root: see
`engine/root_module.py`. If it leaves out a part of the chain that changes the result, the call raises.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

from .errors import PlanError

Forward = Callable[..., Any]

FOREIGN = "foreign"
ORDER = (
    "compile.skip",
    *("reentry", "context", "pp.stage", "hooks", "modalities"),  # on the root
    *("batch.check", "batch.input_grads", "rng", "routing"),  # on the root
    *("tp.stored", "tp.check", "sp.decide", "cp.inputs"),  # on the root
    *("chunk_batch.decide", "hooks.outputs", "loss", "pp.nodes", "later"),  # on the root
    *("chunk_batch", "ep.shared", "recompute", "hf.checkpointing"),
    *("cp.resume", "cp.backbone", "cp.rotary", "rotary.length"),
    *("tp.full_region", "sp.sublayer", "sp.all_gather", "tp.dropout", "dry_run.watch", "dry_run.once"),
    *("cp.mixer", "router", "dry_run.constant"),
    FOREIGN,
    *(
        "ep.layer",
        "compile",
        "cp.head",
        "loss.defer",
        "tp.all_gather",
        "tp.embedding",
        "kernel.norm",
        "kernel.swiglu",
    ),
)
"""Of the wrappers, outermost first. Each gets the next as an argument."""

_ESSENTIAL = {
    *("tp.rowwise", "tp.all_gather", "tp.embedding", "tp.experts", "sp.sublayer", "sp.all_gather"),
    *("cp.backbone", "cp.rotary", "cp.mixer", "ep.dispatch", "lora.experts", "batch_norm"),
}
_ATTRIBUTE = "_fsdp_factory_chain"


class ForwardConflict(PlanError):
    """Names its module by class, unless it is raised within `naming_conflicts`."""

    module: Any


class Chain:
    def __init__(self, module: Any) -> None:
        self._module, self._wrappers = module, dict[str, Forward]()
        self._implementation = self.installed = vars(module).get("forward")
        self.implemented_by = FOREIGN if self._implementation else ""
        self.foreign: Forward | None = None
        self._inner = self._signature = module.forward
        self._watched: Forward | None = None
        self._was_reached = False

    def wrap(self, name: str, wrapper: Forward, *bound: Any) -> None:
        """The module runs `wrapper(*bound, forward, *args, **kwargs)`, at the place of `name` in `ORDER`."""
        if name in self._wrappers or name not in ORDER:
            raise self._conflict(f"{name} must have a place in ORDER, and may wrap a module only once")
        self._wrappers[name] = functools.partial(wrapper, *bound)
        self._install()

    def replace(self, name: str, implementation: Forward, supersedes: Collection[str] = ()) -> None:
        """`supersedes` names the implementations whose work the new one does too."""
        if self.implemented_by == FOREIGN and FOREIGN not in supersedes:
            raise self._conflict(
                f"{name} has to replace its forward, and would drop {name_of(self._implementation)}. "
                "Use a forward hook, or wrap the forward in a feature's patch_model"
            )
        if self.implemented_by not in ("", *supersedes):
            raise self._conflict(f"both {self.implemented_by} and {name} replace its forward")
        self.implemented_by, self._implementation = name, implementation
        self._install()

    def snapshot(self) -> Callable[[], None]:
        """Returns what makes the chain as it is now."""
        state, wrappers = dict(vars(self)), dict(self._wrappers)
        return lambda: vars(self).update(state, _wrappers=dict(wrappers))

    def __contains__(self, name: str) -> bool:
        return name in self._wrappers

    @property
    def implementation(self) -> Forward:
        return self._implementation or MethodType(type(self._module).forward, self._module)

    @property
    def essential(self) -> list[str]:
        return sorted(_ESSENTIAL.intersection((self.implemented_by, *self._wrappers)))

    def guard(self) -> None:
        """Before a call of the model. Has someone else's forward checked for calling what it replaced."""
        if (forward := vars(self._module).get("forward")) is not self.installed or self.foreign:
            if self._watched is None:
                self._module.register_forward_hook(self._require_reached)
            self._watched, self._was_reached = forward, False

    def __str__(self) -> str:
        forward = vars(self._module).get("forward")
        names = {name: name for name in self._wrappers} | {FOREIGN: self.foreign and name_of(self.foreign)}
        last = name_of(self.implementation) if self.implemented_by in ("", FOREIGN) else self.implemented_by
        if forward and forward is not self.installed:
            names["later" if "later" in names else ""] = name_of(forward)
        return " > ".join(filter(None, (*map(names.get, ("", *ORDER)), last)))

    @contextmanager
    def exposed(self) -> Iterator[None]:
        """A forward that is set in the block takes the place `FOREIGN`."""
        module, shown = self._module, self.foreign
        vars(module)["forward"] = shown = shown or MethodType(_entry_of(type(module).forward), module)
        try:
            yield
        finally:
            if (forward := vars(module).pop("forward", None)) is not shown:
                self.foreign = forward
            self._install()

    def enter(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs what lies inside the place `FOREIGN`."""
        self._was_reached = True
        return self._inner(*args, **kwargs)

    def _of_class(self, /, *args: Any, **kwargs: Any) -> Any:
        """Looked up at each call, as without a chain, so that a later patch of the class counts."""
        return type(self._module).forward(self._module, *args, **kwargs)

    def _install(self) -> None:
        def signed(forward: Forward) -> Forward:  # wrappers and trainers read its parameters
            return functools.wraps(self._signature)(functools.partial(forward))

        place, self._inner = ORDER.index(FOREIGN), self._implementation or self._of_class
        for name in filter(self._wrappers.__contains__, reversed(ORDER[place:])):
            self._inner = functools.partial(self._wrappers[name], self._inner)
        forward = self.foreign or (self.enter if self.essential else self._inner)
        for name in filter(self._wrappers.__contains__, reversed(ORDER[:place])):
            forward = functools.partial(self._wrappers[name], signed(forward))
        if self._wrappers or self._implementation or self.foreign:
            # The compiler shares a method's graphs among modules, and gives each partial its own.
            is_method = forward is self._implementation and isinstance(forward, MethodType)
            self.installed = vars(self._module)["forward"] = forward if is_method else signed(forward)

    def _require_reached(self, *_: object) -> None:
        if not self._was_reached and (forward := vars(self._module).get("forward")) is self._watched:
            culprit = name_of(self.foreign if forward is self.installed else forward)
            raise self._conflict(
                f"{culprit} has taken the place of its forward, and so leaves out "
                f"{' and '.join(self.essential)}. Call the forward that it replaced, or use a forward hook"
            )

    def _conflict(self, problem: str) -> ForwardConflict:
        conflict = ForwardConflict(f"in a {type(self._module).__name__}, {problem}.")
        conflict.module = self._module
        return conflict


def chain(module: Any) -> Chain:
    own = existing_chain(module)
    if own is None or vars(module).get("forward") is not own.installed:
        own = vars(module)[_ATTRIBUTE] = Chain(module)
    return own


def existing_chain(module: Any) -> Chain | None:
    return vars(module).get(_ATTRIBUTE)


def has_foreign_implementation(module: Any) -> bool:
    own = existing_chain(module)
    return own.implemented_by == FOREIGN if own else "forward" in vars(module)


def has_foreign_forward(module: Any) -> bool:
    """Whenever it was set."""
    own = existing_chain(module)
    is_later = own is not None and vars(module).get("forward") is not own.installed
    return is_later or has_foreign_implementation(module) or bool(own and own.foreign)


@contextmanager
def naming_conflicts(model: Any) -> Iterator[None]:
    try:
        yield
    except ForwardConflict as conflict:
        path = next((name for name, module in model.named_modules() if module is conflict.module), "")
        raise PlanError(f"{path or 'the model'}: {conflict}") from None


def without_partials(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: Any) -> str:
    function = without_partials(function)
    return getattr(function, "__qualname__", type(function).__name__)


def wrap_method(module: Any, name: str, wrapper: Forward, *bound: Any) -> None:
    """For other methods than `forward`, such as `generate`."""
    method = getattr(module, name)
    setattr(module, name, functools.wraps(method)(functools.partial(wrapper, *bound, method)))


def by_name(forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, all as keywords."""
    names = inspect.signature(forward).parameters if args else ()
    return dict(zip(names, args, strict=False)) | dict(kwargs)


@functools.cache
def _entry_of(own: Forward) -> Forward:
    return functools.wraps(own)(
        lambda module, /, *args, **kwargs: vars(module)[_ATTRIBUTE].enter(*args, **kwargs)
    )
