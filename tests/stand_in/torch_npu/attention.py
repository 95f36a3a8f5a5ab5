"""Fused attention, in the TND layout alone."""

from collections import Counter
from itertools import pairwise

import torch

from .contract import op, require, require_one_dtype

LANES = 8
modes = Counter()
"""Forward calls, by sparse mode (None with no mask) and by whether there were several sequences."""

_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_BAND = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_LENGTHS = """int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,
    int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="",
    Tensor? sink=None"""
_TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@op(
    f"""Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS}, float scale=1.,
    {_BAND}, {_LENGTHS}, Tensor? dropout_mask=None, int seed=0, int offset=0""",
    "(Tensor, Tensor, Tensor, Tensor, int, int, int)",
    has_backward=True,
)
def npu_fusion_attention(query, key, value, scale, **options):
    has_mask, has_several = options["atten_mask"] is not None, len(options["actual_seq_qlen"]) > 1
    modes[options["sparse_mode"] if has_mask else None, has_several] += 1
    results = []
    for _, keys, scores in _sequences(query, key, value, scale, **options):
        largest = scores.amax(-1, keepdim=True).detach()
        total = (scores - largest).exp().sum(-1, keepdim=True)
        output = scores.softmax(-1) @ _by_head(value[keys], len(scores))
        results.append([output.to(query.dtype), largest.expand(-1, -1, LANES), total.expand(-1, -1, LANES)])
    return (
        *(torch.cat(parts, 1).transpose(0, 1) for parts in zip(*results, strict=True)),
        torch.empty(0),
        0,
        0,
        0,
    )


@op(
    f"""Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, {_MASKS},
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,
    float scale_value=1., {_BAND}, int seed=0, int offset=0, int numels=0, {_LENGTHS}""",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    has_backward=False,
)
def npu_fusion_attention_grad(query, key, value, dy, softmax_max, softmax_sum, attention_in, **options):
    """From the statistics and the output that it is given, as the real one works."""
    require_one_dtype(query, dy, attention_in)
    require(dy.shape == attention_in.shape == query.shape, "dy and attention_in shaped as the output")
    for statistic in (softmax_max, softmax_sum):
        require(statistic.shape == (*query.shape[:2], LANES), "statistics as [T, N, 8]")
        require(statistic.dtype == torch.float32 and (statistic == statistic[..., :1]).all(), "8 fp32 copies")
    heads, scale, grads = query.shape[1], options["scale_value"], []
    for queries, keys, scores in _sequences(query, key, value, scale, **options):
        q, grad, output, largest, total = (
            _by_head(tensor[queries], heads) for tensor in (query, dy, attention_in, softmax_max, softmax_sum)
        )
        k, v = _by_head(key[keys], heads), _by_head(value[keys], heads)
        weights = (scores - largest[..., :1]).exp() / total[..., :1]
        slopes = weights * (grad @ v.mT - (grad * output).sum(-1, keepdim=True)) * scale
        grouped = (
            part.unflatten(0, (key.shape[1], -1)).sum(1) for part in (slopes.mT @ q, weights.mT @ grad)
        )
        grads.append([slopes @ k, *grouped])
    joined = (torch.cat(parts, 1).transpose(0, 1).to(query.dtype) for parts in zip(*grads, strict=True))
    return *joined, torch.empty(0), torch.empty(0)


def _sequences(query, key, value, scale, head_num, actual_seq_qlen, actual_seq_kvlen, **options):
    require_one_dtype(query, key, value)
    require(options["input_layout"] == options["softmax_layout"] == "TND", "the stand-in has TND alone")
    require(all(options[name] is None for name in ("pse", "padding_mask", "prefix", "sink")), "no extras")
    require(options["keep_prob"] == 1, "the stand-in has no dropout")
    require(key.shape == value.shape and query.shape[2] == key.shape[2] <= 512, "one head size, up to 512")
    require(head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0, "up to 256 heads, in groups")
    require(1 <= len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024, "1 to 1,024 sequences")
    bounds = []
    for tensor, ends in ((query, actual_seq_qlen), (key, actual_seq_kvlen)):
        require(ends[0] > 0 and ends == sorted(ends) and ends[-1] == len(tensor) <= 2**20, "cumulative ends")
        bounds.append([slice(*pair) for pair in pairwise([0, *ends])])
    longest = tuple(max(run.stop - run.start for run in runs) for runs in bounds)
    for queries, keys in zip(*bounds, strict=True):
        scores = _by_head(query[queries], head_num) @ _by_head(key[keys], head_num).mT * scale
        hidden = _hidden(*scores.shape[1:], longest, **options)
        require(not hidden.all(1).any(), "no query without a key")
        yield queries, keys, scores.masked_fill(hidden, -torch.inf)


def _hidden(queries, keys, longest, atten_mask, sparse_mode, pre_tockens, next_tockens, **_):
    if atten_mask is None:  # whatever the mode says, and with no error
        return torch.zeros(queries, keys, dtype=torch.bool)
    require(atten_mask.dtype in (torch.bool, torch.uint8), "a bool or uint8 mask")
    if sparse_mode == 1:
        require(atten_mask.shape == longest, "a mask as [longest query, longest key]")
        return atten_mask[:queries, :keys].bool()
    require(sparse_mode in (2, 3, 4) and atten_mask.bool().equal(_TRIANGLE), "the 2048 x 2048 triangle")
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * (sparse_mode != 2)
    return (ahead > next_tockens) | (-ahead > pre_tockens) if sparse_mode == 4 else ahead > 0


def _by_head(tensor, heads):
    return tensor.float().repeat_interleave(heads // tensor.shape[1], 1).transpose(0, 1)
