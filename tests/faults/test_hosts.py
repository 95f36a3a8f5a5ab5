import sys
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants

from ..support import hub, zoo
from ..support.hosts import ADDRESSES, Hosts
from ..support.launch import launch, wait_for
from ..support.parity import (
    assert_identical,
    assert_parity,
    assert_tensors_close,
    loaded_state,
    reference_step,
    state_of,
    text_batches,
)

PROGRAM = ("-m", "tests.faults.on_hosts")


def published(path, folder):
    """In several files."""
    zoo.plain(path).save_pretrained(folder, max_shard_size="40KB")
    return {file.name for file in folder.iterdir()}


def _download_as_two_hosts(port, folder):
    with pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        host, local_rank = divmod(dist.get_rank(), 2)
        patch.setenv("LOCAL_RANK", str(local_rank))
        return loaded_state(hub.NAME, cache_dir=folder / f"cache-{host}")


def test_each_host_asks_for_each_file_once(ranks, checkpoint, tmp_path):
    files, log = published(path := checkpoint("llama"), tmp_path / "hub"), tmp_path / "requests"
    with hub.server(tmp_path / "hub", "127.0.0.1", 0, log) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        states = ranks(4).run(_download_as_two_hosts, server.server_port, tmp_path)
        requests = Counter(line.partition(" ")[2] for line in log.read_text().splitlines())
        log.unlink()
        ranks(4).run(_download_as_two_hosts, server.server_port, tmp_path)
        server.shutdown()
    assert_identical(states, [state_of(zoo.plain(path))] * 4)
    assert (set(requests.values()), {f"GET {file}" for file in files} - requests.keys()) == ({2}, set())
    assert log.read_text().splitlines() == ["127.0.0.1 HEAD config.json"] * 2


@pytest.mark.slow
def test_two_hosts_with_and_without_a_shared_folder(checkpoint, tmp_path):
    files, log = published(path := checkpoint("mixtral"), tmp_path / "hub"), tmp_path / "requests"
    with Hosts(tmp_path) as hosts:
        hosts.start(0, sys.executable, "-I", hub.__file__, tmp_path / "hub", ADDRESSES[0], 8000, log)
        agents = hosts.torchrun(
            2, *PROGRAM, "train_and_save", hosts.local, tmp_path, HF_ENDPOINT="http://host-0:8000"
        )
        assert [agent.wait(600) for agent in agents] == [0, 0], hosts.log(0).read_text()
    downloads = [line for line in log.read_text().splitlines() if " GET " in line]
    assert sorted(downloads) == sorted(f"{address} GET {file}" for address in ADDRESSES for file in files)
    results = [torch.load(tmp_path / f"results-{rank}", weights_only=False) for rank in range(4)]
    assert_parity([own["step"] for own in results], reference_step(zoo.plain(path), text_batches(2)))
    for own in results:
        assert_identical(own["resumed"][0], own["straight"][0])
        assert_tensors_close(own["resumed"][1]["weights"], own["straight"][1]["weights"])
    assert_identical(state_of(zoo.plain(hosts.disks[0] / "model")), state_of(zoo.plain(path)))
    assert not (hosts.disks[1] / "model").exists()
    assert not list(hosts.disks[0].glob("checkpoint/*"))


@pytest.mark.slow
def test_a_cut_cable_ends_both_hosts(checkpoint, tmp_path):
    with Hosts(tmp_path) as hosts:
        agents = hosts.torchrun(1, *PROGRAM, "train_for_good", checkpoint("llama"))
        wait_for("step 3", hosts.log(1), agents[1])
        hosts.run(1, "ip", "link", "set", "eth0", "down")
        assert [agent.wait(300) for agent in agents] == [1, 1]
    assert "rank 1 is missing from forward_backward" in hosts.log(0).read_text()
    assert "its store, which is on the first host, does not answer" in hosts.log(1).read_text()


@pytest.mark.slow
def test_a_rank_that_never_comes_is_named(checkpoint, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, sys, time\n"
        "time.sleep(600 * int(os.environ['RANK']))\n"
        "from fsdp_factory import ModelFactory\n"
        "ModelFactory.create(sys.argv[1], {'timeout': 3})\n"
    )
    assert "rank 1 did not come to ModelFactory.create" in launch(script, checkpoint("llama"), ranks=2).stderr
