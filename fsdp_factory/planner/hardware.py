"""The devices and links that a plan is for."""

import functools
import tomllib
from dataclasses import dataclass, replace
from importlib.resources import files

import torch

from fsdp_factory._base.errors import PlanError
from fsdp_factory.cluster.report import ClusterReport, Figures

_USABLE = 0.9
"""Of a device's memory. The rest is for the allocator's waste and the communication library."""


@dataclass(frozen=True)
class Hardware:
    name: str
    device_type: str
    memory: int | None
    """Bytes that a rank's tensors may take."""
    devices_per_node: int
    matmul_flops: dict[str, float]
    memory_bandwidth: float
    intra_node_bandwidth: float
    inter_node_bandwidth: float
    latency: float
    """Seconds of one hop of a collective."""
    launch: float
    """Seconds that the smallest operator takes."""
    overlap: float
    """How much of FSDP's traffic can hide behind computing."""
    driver_name: str = ""
    """A part of what the driver calls it, where that is not `name`."""
    is_measured: bool = False
    unmeasured_links: tuple[str, ...] = ()

    @property
    def is_accelerator(self) -> bool:
        return self.device_type != "cpu"

    def seconds(self, flops: float, moved: float, dtype: torch.dtype) -> float:
        rate = self.matmul_flops["fp32" if dtype.itemsize > 2 else "bf16"]
        return max(flops / rate, moved / self.memory_bandwidth, self.launch)

    def bandwidth(self, size: int, stride: int) -> float:
        """At which one of `size` ranks, `stride` ranks apart, sends in a ring."""
        span = size * stride
        if span <= self.devices_per_node and self.devices_per_node % span == 0:
            return self.intra_node_bandwidth
        # The ring leaves a node once, and its members there pool their links to do so.
        members = max(1, min(size, self.devices_per_node // stride))
        return min(self.intra_node_bandwidth, self.inter_node_bandwidth * members)

    def all_to_all_bandwidth(self, size: int) -> float:
        """The same among `size` adjacent ranks, when each sends straight to all the others."""
        if size <= self.devices_per_node:
            return self.bandwidth(size, 1)
        leaving = (size - self.devices_per_node) / (size - 1)
        return min(self.intra_node_bandwidth, self.inter_node_bandwidth / leaving)


def named(name: str) -> Hardware:
    known = _known()
    by_type = {hardware.device_type: hardware for hardware in reversed(known.values())}
    if (hardware := (by_type | known).get(name.lower())) is None:
        raise PlanError(
            f"no figures are known for the device {name!r}. Name the nearest of {', '.join(known)} and give "
            "its memory, or plan from a report of `doctor` with --cluster."
        )
    return hardware


def nearest(device_type: str, device_name: str) -> Hardware:
    """The known device that a driver's name speaks of, or else the first of its type."""
    known = (own for own in _known().values() if own.device_type == device_type)
    return next(
        (own for own in known if (own.driver_name or own.name) in device_name.lower()), named(device_type)
    )


def installed(device_type: str) -> Hardware:
    """This host's accelerator. One chip is sold with several sizes of memory."""
    module = torch.get_device_module(device_type)
    memory = module.get_device_properties(module.current_device()).total_memory
    return replace(nearest(device_type, module.get_device_name()), memory=int(memory * _USABLE))


def reported(report: ClusterReport) -> Hardware:
    """What the probe could not measure, such as links between nodes on one node, stays nominal."""
    hardware = replace(
        nearest(report.device_type, report.device_name),
        name=report.device_name,
        memory=int(report.free_memory * _USABLE),
        devices_per_node=report.devices_per_node,
    )
    return hardware if report.figures is None else _measured(hardware, report.figures, report.world_size)


def _measured(hardware: Hardware, figures: Figures, world: int) -> Hardware:
    links = {"in a node": figures.intra_node_bandwidth, "between nodes": figures.inter_node_bandwidth}
    return replace(
        hardware,
        matmul_flops=hardware.matmul_flops | figures.matmul_flops,
        memory_bandwidth=figures.memory_bandwidth,
        intra_node_bandwidth=figures.intra_node_bandwidth or hardware.intra_node_bandwidth,
        inter_node_bandwidth=figures.inter_node_bandwidth or hardware.inter_node_bandwidth,
        latency=figures.latency / hops(world) if figures.latency and world > 1 else hardware.latency,
        is_measured=True,
        unmeasured_links=tuple(link for link, speed in links.items() if speed is None),
    )


def hops(size: int) -> int:
    return (size - 1).bit_length()


@functools.cache
def _known() -> dict[str, Hardware]:
    table = tomllib.loads(files(__package__).joinpath("devices.toml").read_text())
    known = {}
    for name, entry in table.items():
        gibibytes = entry.pop("memory_gib", None)
        known[name] = Hardware(name=name, memory=gibibytes and int(gibibytes * 2**30 * _USABLE), **entry)
    return known
