"""What a search decides, and how much faster a layout must be for each thing that it adds."""

import math
from typing import Any, NamedTuple

_AXIS = 0.04
_HOSTS = 0.03
"""For each doubling of the hosts that a TP, CP or EP group spans. Those links are the least predictable."""
_REPLICAS = 0.02
_ACCUMULATION = 0.005
"""For each doubling of the micro-batches."""
_SWITCHES = {
    "sequence_parallel": 0.01,
    "recompute_policy": 0.01,
    "cp_type": 0.02,
    "pp_schedule": 0.02,
    "activation_offload": 0.05,
}


class Choice(NamedTuple):
    """Fields of `ParallelArguments`, and a micro-batch's rows. None shards over all ranks that are left."""

    fsdp_size: int | None = None
    tp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1
    ep_fsdp_size: int | None = None
    recompute: bool = False
    pp_size: int = 1
    sequence_parallel: bool = False
    cp_type: str = "ulysses"
    pp_schedule: str = "1f1b"
    recompute_policy: str = "full"
    activation_offload: bool = False
    cpu_offload: bool = False
    micro_batch: int = 1

    @property
    def ranks_per_batch(self) -> int:
        return self.tp_size * self.cp_size * self.pp_size

    @property
    def outline(self) -> tuple[int, ...]:
        """Layouts that share it differ only in details."""
        return self.tp_size, self.cp_size, self.ep_size, self.pp_size, self.recompute

    def as_computed(self) -> "Choice":
        """Without what only changes where weights are stored."""
        return self._replace(
            fsdp_size=None, ep_fsdp_size=None, pp_size=1, pp_schedule="1f1b", cpu_offload=False
        )

    def settings(self, with_defaults: bool = False) -> dict[str, Any]:
        return {
            name: value
            for name in SEARCHED
            if (value := getattr(self, name)) is not None
            if with_defaults or name in _ALWAYS_SAID or value != self._field_defaults[name]
        }

    def handicap(self, world: int, devices_per_node: int, micro_batches: int) -> float:
        """What its time is multiplied by in the ranking. A smaller gain is within the planner's error."""
        stage = world // self.pp_size
        widest = max(self.tp_size * self.cp_size, self.ep_size)
        shards = ((self.fsdp_size, self.tp_size), (self.ep_fsdp_size, self.ep_size))
        return (
            1
            + _AXIS * sum(size > 1 for size in (self.tp_size, self.cp_size, self.ep_size, self.pp_size))
            + _HOSTS * math.log2(max(widest / devices_per_node, 1))
            + _REPLICAS * any(size and size * degree < stage for size, degree in shards)
            + _ACCUMULATION * math.log2(micro_batches)
            + sum(
                cost for name, cost in _SWITCHES.items() if getattr(self, name) != self._field_defaults[name]
            )
        )

    def __str__(self) -> str:
        def size(name: str, variant: str = "") -> list[str]:
            count, kind = getattr(self, f"{name}_size"), getattr(self, variant, None)
            said = f"({kind})" if variant and kind != self._field_defaults[variant] else ""
            return [f"{name}={count}{said}"] if count and (count > 1 or "fsdp" in name) else []

        words = [*size("fsdp"), *size("tp"), *["sp"] * self.sequence_parallel, *size("cp", "cp_type")]
        words += [*size("ep"), *size("ep_fsdp"), *size("pp", "pp_schedule")]
        words += ["recompute" + "(selective)" * (self.recompute_policy != "full")] * self.recompute
        words += [name for name in ("activation_offload", "cpu_offload") if getattr(self, name)]
        return " ".join(words) or "FSDP alone"


SEARCHED = tuple(name for name in Choice._fields if name != "micro_batch")
_ALWAYS_SAID = ("fsdp_size", "tp_size", "cp_size", "ep_size", "ep_fsdp_size", "recompute", "pp_size")
