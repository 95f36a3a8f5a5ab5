"""The devices and links that a plan is for."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files

import torch

from fsdp_factory._base.errors import PlanError
from fsdp_factory.cluster.report import ClusterReport, Figures

_USABLE = 0.9
"""Of a device's memory. The rest is for the allocator's waste and the communication library."""
_HOST_MEMORY = 96 * 2**30
"""For each rank of a named device: most of a host with 1 TB for eight."""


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
    compiled: float
    """The share of the time outside matmuls that is left once the compiler has fused it."""
    efficiency: dict[str, float] = field(default_factory=dict)
    """The rates of `attention`, `grouped` GEMMs and `fp8`, over that of a plain matmul in bf16."""
    fp8_kernels: Sequence[str] = ()
    """`float8` and `mx`, if it has those. Other recipes are emulated."""
    host_memory: int = 0
    """Bytes that a rank may offload."""
    host_bandwidth: float = 2e10
    """Of a copy to the host, and of a rank's update there."""
    driver_name: str = ""
    """A part of what the driver calls it, where that is not `name`."""
    is_measured: bool = False
    unmeasured_links: tuple[str, ...] = ()

    @property
    def is_accelerator(self) -> bool:
        return self.device_type != "cpu"

    def rate(self, kind: str) -> float:
        """FLOP/s, for a dtype's name or a kind of `efficiency`."""
        return self.matmul_flops.get(kind) or self.matmul_flops["bf16"] * self.efficiency.get(kind, 1)

    def exposed(self, copying: float, computing: float) -> float:
        """The seconds of a copy in the background for which the device still waits."""
        return copying - self.overlap * min(copying, computing)

    def bandwidth(self, size: int, stride: int) -> float:
        """At which one of `size` ranks, `stride` ranks apart, sends in a ring."""
        span = size * stride
        if span <= self.devices_per_node and self.devices_per_node % span == 0:
            return self.intra_node_bandwidth
        # The ring leaves a node once, and its members there pool their links to do so.
        members = max(1, min(size, self.devices_per_node // stride))
        return min(self.intra_node_bandwidth, self.inter_node_bandwidth * members)

    def all_to_all_bandwidth(self, size: int, stride: int) -> float:
        """The same when each sends straight to all the others."""
        if size <= (members := max(self.devices_per_node // stride, 1)):
            return self.bandwidth(size, stride)
        leaving = (size - members) / (size - 1)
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


def with_own_host(hardware: Hardware, host_memory: int) -> Hardware:
    return replace(hardware, host_memory=int(host_memory * _USABLE / hardware.devices_per_node))


def hops(size: int) -> int:
    return (size - 1).bit_length()


@functools.cache
def _known() -> dict[str, Hardware]:
    table = tomllib.loads(files(__package__).joinpath("devices.toml").read_text())
    known = {}
    for name, entry in table.items():
        gibibytes = entry.pop("memory_gib", None)
        memory = gibibytes and int(gibibytes * 2**30 * _USABLE)
        known[name] = Hardware(name=name, memory=memory, host_memory=_HOST_MEMORY, **entry)
    return known
