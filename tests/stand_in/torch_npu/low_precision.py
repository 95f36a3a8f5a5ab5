"""The 8-bit ops of the Ascend 950. Scales lie in pairs along the quantized axis."""

import torch
import torch.nn.functional as F

from . import npu
from .contract import FLOATS, HALVES, op, require

HIFLOAT8, E8M0 = 290, 293
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
DTYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16, 23: FLOAT8[1], 24: FLOAT8[0]}
DTYPES |= {291: FLOAT8[1], 292: FLOAT8[0]}


def _hifloat8_sizes():
    """The last is infinity. Codes here are places in this list, which the real ones are not."""
    sizes = [0.0, *(2.0**exponent for exponent in range(-22, -15))]
    for exponent in range(-15, 16):
        steps = 8 if abs(exponent) < 4 else 4 if abs(exponent) < 8 else 2
        sizes += [2.0**exponent * (1 + step / steps) for step in range(steps)]
    return torch.tensor(sizes)


_SIZES = _hifloat8_sizes()


def _require_950():
    require(npu.chip.startswith("Ascend950"), "an Ascend 950")


def _values(data, code):
    if code is None:
        require(data.dtype in (*FLOAT8, *FLOATS), f"a float dtype or a code for it, not {data.dtype}")
        return data.float()
    require(code == HIFLOAT8 and data.dtype == torch.uint8, "HiFloat8 as uint8")
    return _SIZES[data.long() % 128].where(data % 128 < 127, torch.inf) * (1 - 2 * (data // 128).float())


@op("Tensor input, int dtype, int? input_dtype=None", "Tensor", has_backward=True)
def npu_dtype_cast(input, dtype, input_dtype):
    _require_950()
    values = _values(input, input_dtype)
    if dtype != HIFLOAT8:
        return values.to(DTYPES[dtype])
    codes = torch.bucketize(values.abs().contiguous(), (_SIZES[1:] + _SIZES[:-1]) / 2, right=True)
    return (codes + 128 * (values < 0)).to(torch.uint8)


def _to_mx(values, dst_type, scale_alg):
    """Along the last axis, whose last block may be short."""
    require(DTYPES.get(dst_type) in FLOAT8 and scale_alg == 1, "the stand-in has FP8 with scales rounded up")
    dtype, width = DTYPES[dst_type], values.shape[-1]
    blocks = F.pad(values.float(), (0, -width % 64)).unflatten(-1, (-1, 2, 32))
    mantissas, exponents = (blocks.abs().amax(-1) / torch.finfo(dtype).max).frexp()
    exponents = (exponents - (mantissas == 0.5).int()).where(mantissas > 0, -127).clamp(min=-127)
    data = (blocks.double() / 2.0 ** exponents[..., None].double()).flatten(-3)[..., :width]
    return data.float().to(dtype), (exponents + 127).to(torch.uint8)


def from_mx(data, pairs):
    width = data.shape[-1]
    require(data.dtype in FLOAT8 and pairs.dtype == torch.uint8, "FP8 with scales as uint8")
    require(pairs.shape == (*data.shape[:-1], -(-width // 64), 2), f"no scales of shape {pairs.shape}")
    is_turned = [
        tensor.stride(-2 - extra) < tensor.stride(-1 - extra) for extra, tensor in enumerate((data, pairs))
    ]
    require(1 in pairs.shape or is_turned[0] == is_turned[1], "scales that are transposed as their values")
    return data.float() * (2.0 ** (pairs.float() - 127)).flatten(-2).repeat_interleave(32, -1)[..., :width]


@op(
    """Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, int block_size=32,
    int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0""",
    "(Tensor, Tensor)",
    has_backward=False,
)
def npu_dynamic_mx_quant(input, axis, dst_type, block_size, scale_alg, **_):
    _require_950()
    require(input.dtype in FLOATS and input.numel(), "floats")
    require(input.dtype in HALVES or input.shape[axis] >= 32, "a whole block, in fp32")
    require(axis in (-1, -2) and block_size == 32, "the stand-in has blocks of 32 on the last two axes")
    if axis == -2:
        data, pairs = _to_mx(input.mT, dst_type, scale_alg)
        return data.mT, pairs.transpose(-3, -2)
    return _to_mx(input, dst_type, scale_alg)


@op(
    """Tensor x, Tensor group_index, *, str round_mode="rint", int dst_type=23, int blocksize=32,
    int? scale_alg=0, float? dst_type_max=0.0""",
    "(Tensor, Tensor)",
    has_backward=False,
)
def npu_grouped_dynamic_mx_quant(x, group_index, dst_type, blocksize, scale_alg, **_):
    _require_950()
    require(x.dtype in HALVES and x.ndim == 2 and blocksize == 32, "a matrix of halves, and blocks of 32")
    require(group_index.dtype == torch.int32 and group_index[-1] == len(x), "the groups' ends, as int32")
    data = torch.empty(x.shape, dtype=DTYPES[dst_type])
    scales = torch.zeros(len(x) // 64 + len(group_index), x.shape[1], 2, dtype=torch.uint8)
    for rows, pairs in group_places(group_index):
        if rows.stop > rows.start:
            own, own_scales = _to_mx(x[rows].T, dst_type, scale_alg)
            data[rows], scales[pairs] = own.T, own_scales.transpose(0, 1)
    return data, scales


def group_places(ends):
    """Each group's rows, and its pairs of scales."""
    for index, (start, stop) in enumerate(zip([0, *ends.tolist()], ends.tolist(), strict=False)):
        first = start // 64 + index
        yield slice(start, stop), slice(first, first - (start - stop) // 64)


def restored_for_groups(left, right, ends, group_type, options):
    """The operands of a grouped MX product, in fp32."""
    _require_950()
    require(options.pop("scale_dtype") == options.pop("per_token_scale_dtype") == E8M0, "E8M0 scales")
    (first,), (second,) = options.pop("per_token_scale"), options.pop("scale")
    if group_type == 0:
        return from_mx(left, first), from_mx(right.mT, second.transpose(1, 2)).mT
    return tuple(
        turn(torch.cat([from_mx(data[:, rows], scales[:, pairs]) for rows, pairs in group_places(ends)], 1))
        for data, scales, turn in ((left, first, _by_column), (right.T, second.transpose(0, 1), _turned))
    )


def _turned(matrix):
    return matrix.T.contiguous()


def _by_column(matrix):
    return _turned(matrix).T


@op(
    """Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None,
    Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None,
    int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None""",
    "Tensor",
    has_backward=False,
)
def npu_quant_matmul(x1, x2, scale, pertoken_scale, output_dtype, x1_dtype, x2_dtype, group_sizes, **rest):
    _require_950()
    require(DTYPES.get(output_dtype) in FLOATS, "an output_dtype, or the result is int8")
    require(x1.numel() and x2.numel() and max(x2.shape) < 65536, "sizes from 1 to 65,535")
    require(x1.itemsize == x2.itemsize == 1 and x1_dtype == x2_dtype, "8-bit operands of one family")
    if group_sizes:
        require(rest["scale_dtype"] == rest["pertoken_scale_dtype"] == E8M0, "E8M0 scales")
        require(group_sizes == [1, 1, 32], "blocks of 32")
        result = from_mx(x1, pertoken_scale) @ from_mx(x2.T, scale.transpose(0, 1)).T
    else:
        require(scale.shape in [(1,), x2.shape[1:]] and pertoken_scale.shape == x1.shape[:1], "scales by row")
        result = _values(x1, x1_dtype) @ _values(x2, x2_dtype) * scale * pertoken_scale[:, None]
    return result.to(DTYPES[output_dtype])
