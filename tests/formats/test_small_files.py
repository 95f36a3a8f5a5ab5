"""Plan files and probe reports that releases wrote."""

from pathlib import Path

import fsdp_factory
from fsdp_factory import ClusterReport, ParallelArguments, load_arguments

HERE = Path(__file__).parent


def test_plan_file_version_1():
    args = load_arguments(HERE / "plan-1.yaml")
    sizes = {"fsdp_size": 8, "tp_size": 2, "cp_size": 1, "ep_size": 1, "recompute": False}
    assert args.parallel == ParallelArguments(**sizes, sequence_parallel=True)
    assert (args.model.model_name_or_path, args.optimization.chunk_loss_size) == ("llama-8b", 512)


def test_probe_report_version_1(checkpoint):
    report = ClusterReport.read(HERE / "report-1.json")
    assert (report.world_size, report.nodes, report.device_type) == (2, 1, "cpu")
    found = fsdp_factory.plan(checkpoint("llama"), {"tp_size": 2}, seq_len=8, cluster=HERE / "report-1.json")
    assert found.world_size == 2
    assert found.hardware.intra_node_bandwidth == report.figures.intra_node_bandwidth
