"""An expert layer in float64, and how far from it a result may lie.

A kernel may round at several steps. Each value here has a radius: the root of the summed squares of
the most that each rounding can move it. Their signs are random, so a radius is at least 1.7
deviations of the error.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from infini.ops._records import Values, assert_close
from infini.ops._records.compare import require
from infini.ops._records.elementwise.quantized import dynamic_scales, quantized, scale_shape
from infini.ops._records.product.reference import SCALE_BLOCK, gated, scaled, truncation_error
from infini.ops._records.product.scaled import FP8_TERM_ERROR

_RADII = 3  # That any one result may be off.


@dataclasses.dataclass
class _Estimate:
    values: Tensor
    radii: Tensor


def _rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    format_ = torch.finfo(dtype)
    return format_.eps / 2 * values.abs().clamp(min=format_.smallest_normal)


def _int8_rounding(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True) / 254


def _as_float8(rows: _Estimate, by_groups: bool, is_exact: bool) -> _Estimate:
    """After a dynamic `scaled_quant`. Only of exact rows is it known which way they round."""
    x, fp8 = rows.values, torch.float8_e4m3fn
    scales = dynamic_scales(x, scale_shape(x.shape, "group" if by_groups else "token"), fp8)
    steps = scales.double()
    if by_groups:
        steps = steps.repeat_interleave(SCALE_BLOCK, 1)[:, : x.shape[1]]
    if is_exact:
        return _Estimate(quantized(x, scales, fp8).double() * steps, rows.radii)
    return _Estimate(x, rows.radii.hypot(_rounding(x / steps, fp8) * steps))


def _project(a: Values, name: str, expert: int, rows: _Estimate) -> _Estimate:
    """`rows` times one expert of `w1` or `w2`, plus its bias."""
    dtype, k = a.hidden_states.dtype, rows.values.shape[1]
    scale, bias = getattr(a, f"{name}_scale"), getattr(a, f"{name}_bias")
    term_error = 2**-24 * (4 + 2 * k**0.5) + (0 if dtype == torch.float32 else truncation_error(k))
    if getattr(a, f"{name}_format"):
        weight = a.meaning[name].values[expert]
        magnitudes = a.meaning[name].magnitudes[expert]
        magnitudes = magnitudes.clamp(min=torch.finfo(dtype).smallest_normal)
        term_error += torch.finfo(dtype).eps  # Its scale may be rounded, and then the weight.
        if a.quantize_input and name == "w2":  # See `_input_rounding` for `w1`.
            rows = _Estimate(rows.values, rows.radii.hypot(_int8_rounding(rows.values)))
    elif scale is not None:
        weight = magnitudes = scaled(getattr(a, name)[expert], scale[expert])
        rows = _as_float8(rows, by_groups=scale.shape[2] > 1, is_exact=name == "w1")
        term_error += FP8_TERM_ERROR
    else:
        weight = magnitudes = getattr(a, name)[expert].double()

    addend = torch.zeros(()) if bias is None else bias[expert].double()
    values = rows.values @ weight.T + addend
    term_radii = rows.radii.hypot(term_error * rows.values)
    radii = (term_radii.square() @ magnitudes.square().T).sqrt()
    return _Estimate(values, radii.hypot(_rounding(values, dtype) + 2**-22 * addend.abs()))


def _activate(
    rows: _Estimate, activation: str, parameters: Sequence[float], dtype: torch.dtype
) -> _Estimate:
    values, columns = gated(rows.values, activation, parameters), torch.arange(rows.values.shape[1])
    is_gate = columns % 2 == 0 if activation == "swigluoai" else columns < len(columns) // 2
    # In fp32, a gate's tail near zero is accurate relative to its arguments.
    arguments = rows.values[:, is_gate].abs() * (rows.values[:, ~is_gate].abs() + 1)
    radii = _rounding(values, dtype) + 2**-21 * arguments
    for part in (is_gate, ~is_gate):
        step = _RADII * rows.radii * part
        moved = gated(torch.stack([rows.values - step, rows.values + step]), activation, parameters)
        radii = radii.hypot((moved - values).abs().amax(0) / _RADII)
    return _Estimate(values, radii)


def _input_rounding(a: Values, expert: int, x: Tensor, sums: Tensor, results: Tensor) -> Tensor:
    """The radii that rounding `x` to int8 gives an expert's `results`.

    One rounding moves all of `w1`'s `sums` together, so each is followed through to the results.
    """
    columns, radii = a.meaning["w1"].values[expert].T, []
    reach = _RADII * x.shape[1] ** 0.5  # As far as all of them go, which may be past a clamp.
    for rounding, row, result in zip(_int8_rounding(x), sums, results, strict=True):
        step = reach * rounding * columns
        inner = gated(torch.cat([row - step, row + step]), a.activation, a.activation_params)
        moved = _project(a, "w2", expert, _Estimate(inner, torch.zeros_like(inner))).values
        radii.append((moved - result).abs().unflatten(0, (2, -1)).amax(0).norm(dim=0) / reach)
    return torch.stack(radii)


def mapped_ids(a: Values) -> Tensor:
    """`topk_ids` after `expert_map`, if there is one."""
    ids: Tensor = a.topk_ids.long()
    return ids if a.expert_map is None else ids.where(ids < 0, a.expert_map.long()[ids.clamp(0)])


def assert_layer(out: Tensor, a: Values) -> None:
    """`out` is `fused_experts` of `a`, whose `meaning` has the `Weight` of each packed name."""
    out, ids, inner = out.cpu(), mapped_ids(a), 0
    expected, variances = torch.zeros((2, *out.shape), dtype=torch.float64)
    for expert in ids[ids >= 0].unique().tolist():
        tokens = (ids == expert).any(1).nonzero()[:, 0]
        weights = a.topk_weights[tokens].double().where(ids[tokens] == expert, 0)
        x = a.hidden_states[tokens].double()
        sums = _project(a, "w1", expert, _Estimate(x, torch.zeros_like(x)))
        rows = _activate(sums, a.activation, a.activation_params, out.dtype)
        inner, rows = rows.values.shape[1], _project(a, "w2", expert, rows)
        if a.quantize_input and a.w1_format:
            rows.radii = rows.radii.hypot(_input_rounding(a, expert, x, sums.values, rows.values))
        expected[tokens] += weights.sum(1, keepdim=True) * rows.values
        # A repeated id repeats its error too.
        radii = rows.radii + 2**-23 * rows.values.abs()
        variances[tokens] += (weights.abs().sum(1, keepdim=True) * radii).square()

    radii, error = variances.sqrt(), out.double() - expected
    # Whatever exceeds the radii must pass as the final rounding.
    assert_close(out, expected + error.clamp(-_RADII * radii, _RADII * radii).nan_to_num())
    # Many sums of many terms are much closer on average, which shows a small fault in all of them.
    if min(out.shape[1], inner) >= 64:
        mean = (
            (error / radii.hypot(_rounding(expected, out.dtype)))
            .square()
            .nan_to_num()
            .mean()
            .sqrt()
        )
        require(mean <= 1, f"the results are off by {mean:.2f} radii on average")
