"""The ranks of `optimizers.py`. The peer takes part without TP and experts, which it does not have."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from meters import timed
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.training.optim.muon import newton_schulz


def peer_of(path, batch, names):
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    model(**batch).loss.backward()
    return model, torch.optim.Muon([model.get_parameter(name) for name in names])


def counted_step(engine):
    """This rank's FLOPs, and the entries that it sends to others in each all-to-all."""
    flops, sent, all_to_all = [0], [], dist.all_to_all_single

    def orthogonalize(matrices, group):
        with FlopCounterMode(display=False) as counter:
            result = newton_schulz(matrices, group)
        flops[0] += counter.get_total_flops()
        return result

    def counting(output, given, received, leaving, **options):
        sent.append(sum(leaving) - leaving[dist.get_rank()])
        return all_to_all(output, given, received, leaving, **options)

    with mock.patch.object(dist, "all_to_all_single", counting):
        engine.optimizer("muon", orthogonalize=orthogonalize).step()
    return flops[0], sum(sent[::2]), sum(sent[1::2])


def main(path, parallel, rounds, output):
    engine = ParallelEngine.of(model := ModelFactory.create(path, parallel := json.loads(parallel)))
    ids = torch.randint(1024, (4, 128), generator=torch.Generator().manual_seed(engine.dp_rank))
    engine.forward_backward([batch := {"input_ids": ids, "labels": ids}])
    groups = (own for own in engine.optimizer("muon").param_groups if own["use_muon"])
    matrices = {own for group in groups for own in group["params"]}
    for parameter in set(model.parameters()) - matrices:
        parameter.grad = None
    names = [name for name, own in model.named_parameters() if own in matrices]
    start, counts = engine.full_tensor(names[0]), [None] * dist.get_world_size()
    dist.all_gather_object(counts, counted_step(engine))
    flops, *sent = zip(*counts, strict=True)
    found = {"flops": flops, "sent": [sum(own) / sum(p.numel() for p in matrices) for own in sent], "gap": 0}
    sides = {"ours": engine.optimizer("muon")}
    if not parallel:
        peer, sides["peer"] = peer_of(path, batch, names)
        sides["peer"].step()
        ours, theirs = engine.full_tensor(names[0]), peer.get_parameter(names[0]).full_tensor()
        found["gap"] = float((ours - theirs).norm() / (theirs - start).norm())
    sides["ours"].step()
    found |= {"ours": [], "peer": []}
    for turn in range(int(rounds)):
        for side in list(sides)[:: (-1) ** turn]:
            found[side].append(timed(sides[side].step, engine.device)[1])
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
