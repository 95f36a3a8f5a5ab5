"""Grouped products, token permutation, and both fused with an all-to-all."""

import torch

from .contract import HALVES, op, require, require_one_dtype
from .hccl import communicators
from .low_precision import DTYPES, restored_for_groups

group_sizes = {"Ascend910_93": [8, 16, 32, 64, 128], "Ascend950": [2, 4, 8, 16, 32, 64]}
least_bytes, most_bytes = 2 * 2**20, 100 * 2**20

_EXCHANGE = """Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts,
    int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None,
    Tensor? mm_x=None, Tensor? mm_weight=None, bool trans_gmm_weight=False, bool trans_mm_weight=False"""


@op(
    """Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, Tensor[]? offset=None,
    Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None,
    Tensor? group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None,
    Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, int? group_list_type=0,
    int? act_type=0, int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None,
    int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None""",
    "Tensor[]",
    has_backward=False,
)
def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type, **rest):
    (left,), (right,) = x, weight
    dtype = left.dtype
    if rest["scale"]:
        require(left.is_contiguous() if group_type == 0 else left.T.is_contiguous(), "x as group_type has it")
        dtype = DTYPES[rest.pop("output_dtype")]
        left, right = restored_for_groups(left, right, group_list, group_type, rest)
    require_one_dtype(left, right)
    require(not any(rest.values()) and split_item in (2, 3), "the stand-in has plain products in one tensor")
    require(group_list.dtype == torch.int64 and len(group_list) <= 1024, "up to 1,024 groups, as int64")
    require(group_list_type == 0 or len(group_list) > 1, "counts for more than one group")
    require(left.ndim == 2 and left.numel(), "a matrix that is not empty")
    sizes = (group_list if group_list_type else group_list.diff(prepend=torch.tensor([0]))).tolist()
    if group_type == 0:
        require(left.is_contiguous() and max(right.shape[1:]) < 65536, "x not transposed, widths < 65536")
        return [_products(left, right, sizes).to(dtype)]
    require(group_type == 2 and left.T.is_contiguous() and right.is_contiguous(), "x alone transposed")
    pairs = zip(left.float().split(sizes, 1), right.float().split(sizes), strict=True)
    return [torch.stack([a @ b for a, b in pairs]).to(dtype)]


@op(
    "Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False",
    "(Tensor, Tensor)",
    has_backward=True,
)
def npu_moe_token_permute(tokens, indices, num_out_tokens, padded_mode):
    require_one_dtype(tokens)
    require(tokens.ndim == 2 and not num_out_tokens and not padded_mode, "a matrix, with none dropped")
    require(indices.dtype in (torch.int32, torch.int64) and len(indices) == len(tokens), "integers by token")
    choices = indices[0].numel()
    require(indices.numel() < 2**24 - 1 and choices <= 512, "fewer than 2^24 choices, 512 for a token")
    order = indices.flatten().argsort(stable=True)
    return tokens.repeat_interleave(choices, 0)[order], order.argsort().int()


@op(
    """Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False,
    int[]? restore_shape=None""",
    "Tensor",
    has_backward=True,
)
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape):
    require_one_dtype(permuted_tokens)
    require(permuted_tokens.numel() and not padded_mode and not restore_shape, "rows, and no padded mode")
    require(sorted_indices.dtype == torch.int32, "int32 indices")
    require(sorted_indices.sort().values.tolist() == list(range(len(permuted_tokens))), "a permutation")
    rows = permuted_tokens[sorted_indices]
    if probs is None:
        return rows
    require_one_dtype(probs)
    require(probs.ndim == 2 and probs.shape[1] <= 512, "up to 512 choices for a token")
    return torch.einsum("tkh,tk->th", rows.float().unflatten(0, probs.shape), probs.float()).to(rows.dtype)


@op(
    f"{_EXCHANGE}, bool permute_out_flag=False, str? comm_mode=None",
    "(Tensor, Tensor, Tensor)",
    has_backward=False,
)
def npu_alltoallv_gmm(gmm_x, send_counts, recv_counts, permute_out_flag, **options):
    group, weight = _admit(gmm_x, send_counts, recv_counts, **options)
    order, sizes = _by_expert(recv_counts, group)
    rows = _exchange(gmm_x, send_counts, recv_counts, group)[order]
    return _products(rows, weight, sizes), None, rows if permute_out_flag else None


@op(f"{_EXCHANGE}, str? comm_mode=None", "(Tensor, Tensor)", has_backward=False)
def npu_gmm_alltoallv(gmm_x, send_counts, recv_counts, **options):
    group, weight = _admit(gmm_x, send_counts, recv_counts, **options)
    order, sizes = _by_expert(send_counts, group)
    return _exchange(_products(gmm_x, weight, sizes)[order.argsort()], send_counts, recv_counts, group), None


def _admit(rows, sent, received, gmm_weight, hcom, ep_world_size, trans_gmm_weight, **rest):
    group = communicators[hcom]
    require_one_dtype(rows, gmm_weight, among=HALVES)
    sizes = [size for chip, own in group_sizes.items() if torch.npu.chip.startswith(chip) for size in own]
    require(not any(rest.values()), "the stand-in has no shared expert")
    require(ep_world_size == group.size() and ep_world_size in sizes, f"a group of {sizes} on this chip")
    require(len(sent) == len(received) == len(gmm_weight) * ep_world_size <= 256, "up to 256 experts")
    require(len(gmm_weight) <= 32 and max(gmm_weight.shape[1:]) < 65536, "32 experts a rank, widths < 65536")
    require(sum(sent) == len(rows) < 52428800, "counts that cover the rows")
    require(min(sent + received) > 0, "no count of 0, on which the op is reported to hang")
    by_peer = torch.tensor([sent, received]).view(2, ep_world_size, -1).sum(2) * rows[0].nbytes
    require(least_bytes <= by_peer.min() and by_peer.max() <= most_bytes, "2 to 100 MB to and from each peer")
    require(rows.is_contiguous() and gmm_weight.is_contiguous(), "contiguous tensors")
    return group, gmm_weight.mT if trans_gmm_weight else gmm_weight


def _exchange(rows, sent, received, group):
    arrived = rows.new_empty(sum(received), rows.shape[1])
    by_rank = (torch.tensor(counts).view(group.size(), -1).sum(1).tolist() for counts in (received, sent))
    group.gloo.alltoall_base(arrived, rows.contiguous(), *by_rank).wait()
    return arrived


def _by_expert(counts, group):
    """For rows that lie by rank, and within a rank by expert."""
    table = torch.tensor(counts).view(group.size(), -1)
    experts = torch.arange(table.shape[1]).repeat(group.size()).repeat_interleave(table.flatten())
    return experts.argsort(stable=True), table.sum(0).tolist()


def _products(rows, weight, sizes):
    pairs = zip(rows.float().split(sizes), weight.float(), strict=True)
    return torch.cat([own @ matrix for own, matrix in pairs]).to(rows.dtype)
