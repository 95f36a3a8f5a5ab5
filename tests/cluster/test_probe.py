"""`probe` and `fsdp-factory doctor`"""

import contextlib
import io
import json
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_factory import ClusterReport, ModelFactory, PlanError, probe
from fsdp_factory.cluster import probing
from fsdp_factory.cluster.report import RankFacts, combine
from fsdp_factory.models.census import take_census
from fsdp_factory.runtime import timing
from fsdp_factory.toolkit.cli import main
from ..support import zoo
from ..support.launch import launch


def _brief():
    return mock.patch.object(timing, "_ROUND_SECONDS", 1e-4)


def _probe(folder, own_node):
    rank, world = dist.get_rank(), dist.group.WORLD
    random_state = torch.get_rng_state()
    with (
        _brief(),
        mock.patch.dict(os.environ, GROUP_RANK=str(rank * own_node)),
        mock.patch.object(probing, "available_memory", return_value=2**25 - rank * 2**24),
        mock.patch.object(probing, "versions", return_value={"driver": "unknown", "cann": f"8.{rank}"}),
    ):
        report = probe(out=folder / f"{rank}.json")
    assert dist.group.WORLD is world
    assert torch.equal(random_state, torch.get_rng_state())
    dist.barrier()
    return report


@pytest.mark.parametrize("nodes", [1, 2])
def test_two_ranks(ranks, tmp_path, nodes):
    first, second = reports = ranks(2, "cpu").run(_probe, tmp_path, nodes == 2)
    assert second == replace(first, node_rank=nodes - 1)
    assert (first.world_size, first.nodes, first.devices_per_node) == (2, nodes, 2 // nodes)
    assert first.free_memory == 2**24 // first.devices_per_node
    assert first.disagreements == {"cann": {"8.0": [0], "8.1": [1]}}
    links = (first.figures.intra_node_bandwidth, first.figures.inter_node_bandwidth)
    assert [link is not None for link in links] == [nodes == 1, nodes == 2]
    assert [ClusterReport.read(path) for path in sorted(tmp_path.iterdir())] == reports[:nodes]


def _probe_uneven_nodes():
    with (
        _brief(),
        mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank() // 2)),
        mock.patch.object(probing, "available_memory", return_value=2**24),
    ):
        report = probe()
    dist.new_group([0, 1, 2])  # groups can still be made
    return report


def test_uneven_nodes_measure_both_links(ranks):
    report = ranks(3, "cpu").run(_probe_uneven_nodes)[0]
    assert report.disagreements == {"devices_per_node": {"2": [0, 1], "1": [2]}}
    assert min(report.figures.intra_node_bandwidth, report.figures.inter_node_bandwidth) > 0


def _probe_npu():
    free = (2**24 + dist.get_rank(), 2**30)
    with _brief(), mock.patch.object(torch.npu, "mem_get_info", create=True, return_value=free):
        return probe()


@pytest.mark.slow
def test_hccl_takes_every_call(ranks):
    report = ranks(2, "npu").run(_probe_npu)[1]
    assert (report.device_type, report.device_name) == ("npu", "Ascend910_9391")
    assert (report.free_memory, report.hccl_timeout) == (2**24, 1836)
    assert report.settings["TASK_QUEUE_ENABLE"] == "not set"
    assert report.figures.latency > 0


def _probe_to(folder):
    probe(measure=False, out=folder / str(dist.get_rank()))


def _probe_differently():
    probe(measure=dist.get_rank() == 0)


def _probe_sharded(folder):
    probe(ModelFactory.create({"model_name_or_path": str(folder)}), measure=False)


def test_ranks_refuse_together(ranks, tmp_path, checkpoint):
    (tmp_path / "1").symlink_to("elsewhere")
    pool = ranks(2, "cpu")
    assert all("is a link" in message for message in pool.refusals(PlanError, _probe_to, tmp_path))
    assert "the same `measure`" in pool.refusals(PlanError, _probe_differently)[0]
    assert "sharded model" in pool.refusals(PlanError, _probe_sharded, checkpoint("llama"))[0]


def test_a_problem_names_its_ranks():
    facts = RankFacts("a", "cuda", "H100", 8, {}, None, ["all"])
    odd = replace(facts, problems=["all", "some"], versions={"peft": "1"})
    report = combine([odd, odd, facts, odd], 0)
    assert (report.problems, report.free_memory) == (["all", "on ranks 0-1, 3: some"], 8)
    assert report.disagreements == {"peft": {"1": [0, 1, 3], "not installed": [2]}}


def test_each_parameter_counts_once():
    block = nn.Linear(4, 4, bias=False)
    model = nn.ModuleDict({"embed": nn.Embedding(8, 4), "a": block, "b": block, "head": nn.Linear(4, 8)})
    model.head.weight = model.embed.weight
    model.scale = nn.Parameter(torch.ones(3), requires_grad=False)
    census = take_census(model)
    assert census.modules == {"": 3, "embed": 32, "a": 16, "head": 8}
    assert (census.parameters, census.trainable) == (59, 56)
    assert census.shared == {"b.weight": "a.weight", "head.weight": "embed.weight"}


def test_alone_it_counts_from_a_config_and_starts_no_group(tmp_path):
    model = zoo.build("llama", tie_word_embeddings=True)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    with _brief(), mock.patch.object(dist, "init_process_group", side_effect=AssertionError):
        report = probe(tmp_path)
    assert (report.census, report.census.parameters) == (take_census(model), model.num_parameters())
    assert report.figures.matmul_flops.keys() == {"fp32", "bf16"}


def _doctor(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["doctor", "--no-measure", *flags])
    return output.getvalue()


def test_the_command_prints_once(ranks, checkpoint):
    first, second = ranks(2).run(_doctor, "--json", "--model", str(checkpoint("llama")))
    assert (json.loads(first)["census"]["model"], second) == ("LlamaForCausalLM", "")


@pytest.mark.parametrize(
    ("torch_code", "remedy"),
    [("import torch_npu", "set_env.sh"), ("raise ValueError('half installed')", "--force-reinstall")],
)
def test_the_command_answers_when_torch_does_not_import(tmp_path, torch_code, remedy):
    (tmp_path / "torch.py").write_text(torch_code)
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (tmp_path / "version.cfg").write_text("toolkit_running_version=[1:8.2.RC2]")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = ("doctor", "--json", "--out", tmp_path / "out")
    run = launch("-m", "fsdp_factory", *flags, PYTHONPATH=paths, ASCEND_HOME_PATH=tmp_path)
    assert (run.returncode, run.stderr) == (1, "")
    answer = json.loads(run.stdout)
    assert answer["versions"]["cann"] == "8.2.RC2"
    assert remedy in answer["problems"][0]
    with pytest.raises(PlanError, match="torch could not be imported"):
        ClusterReport.read(tmp_path / "out")
