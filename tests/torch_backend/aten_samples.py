"""Arguments for every ATen schema that we serve, with torch's own results for them."""
# ruff: noqa: C408  (Arguments read best as keywords.)

import dataclasses
import functools
import json
import re
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import infini.ops
from tests.torch_backend.opinfo_calls import clone, recorded_calls

METADATA = Path(infini.ops.__file__).with_name("torch_ops_metadata.json")
ENTRIES = json.loads(METADATA.read_text())["ops"] if METADATA.exists() else []
SAMPLES_PER_SCHEMA = 3
SEED = 7
DISPATCHED = set(torch._C._dispatch_get_all_op_names())
OTHER_FUNCTIONAL_NAMES = {
    "adaptive_avg_pool3d_backward": "_adaptive_avg_pool3d_backward",
    "normal": "normal_functional",
}


@dataclasses.dataclass
class Sample:
    inputs: dict  # By our parameter names, in schema order.
    changed: dict  # The same, after torch's call.
    results: list  # One tensor, or list of tensors, for each output.


def written_calls():
    """Arguments for the schemas that no `OpInfo` reaches."""
    r, i = torch.randn, torch.tensor
    image, volume = r(2, 4, 6, 6), r(2, 4, 5, 5, 5)
    conv2d = dict(self=image, weight=r(3, 4, 3, 3), kernel_size=[3, 3], bias=r(3), stride=[1, 2])
    conv2d |= dict(padding=[1, 0], dilation=[1, 1], groups=1, output_mask=[True] * 3)
    conv2d |= dict(benchmark=False, deterministic=True, allow_tf32=False)
    conv3d = dict(self=volume, weight=r(4, 4, 2, 2, 2), kernel_size=[2] * 3, bias=r(4))
    conv3d |= dict(stride=[1] * 3, padding=[0] * 3)
    resize = dict(output_size=[3, 4], align_corners=False)
    halves = dict(out_dtype=torch.float32)
    int8, fp8 = torch.int8, torch.float8_e4m3fn
    return {
        "_add_relu": dict(self=r(3, 4), other=r(3, 4), alpha=2),
        "_addmm_activation": dict(self=r(8), mat1=r(3, 4), mat2=r(4, 8)),
        "_compute_linear_combination": dict(input=r(3, 4), coefficients=r(2, 3)),
        "_conv_depthwise2d": conv2d | dict(weight=r(4, 1, 3, 3), bias=r(4)),
        "_convert_indices_from_coo_to_csr": dict(self=i([0, 0, 1, 3]), size=4),
        "_convert_indices_from_csr_to_coo": dict(
            crow_indices=i([0, 2, 3]), col_indices=i([0, 2, 1])
        ),
        "_int_mm": dict(self=r(32, 32).to(int8), mat2=r(32, 32).to(int8).T),
        "_logcumsumexp": dict(self=r(3, 4), dim=1),
        "_native_batch_norm_legit": dict(input=image, weight=r(4), bias=r(4), training=True)
        | dict(momentum=0.1, eps=0.1),
        "_scaled_mm": dict(
            self=r(16, 32).to(fp8),
            mat2=r(16, 32).to(fp8).T,
            scale_a=i(0.5),
            scale_b=i(2.0),
            out_dtype=torch.float32,
        ),
        "_slow_conv2d_backward": conv2d | dict(grad_output=r(2, 3, 6, 2)),
        "_slow_conv2d_forward": conv2d,
        "_stack": dict(tensors=[r(2, 3), r(2, 3)], dim=1),
        "_upsample_bicubic2d_aa": resize | dict(self=image),
        "_upsample_bicubic2d_aa_backward": resize
        | dict(grad_output=r(2, 4, 3, 4), input_size=[2, 4, 6, 6]),
        "adaptive_avg_pool3d_backward": dict(grad_output=r(2, 4, 2, 3, 2), self=volume),
        "addmm": halves | dict(self=r(3, 5).half(), mat1=r(3, 4).half(), mat2=r(4, 5).half()),
        "baddbmm": halves
        | dict(self=r(2, 3, 5).half(), batch1=r(2, 3, 4).half(), batch2=r(2, 4, 5).half()),
        "bernoulli": dict(self=torch.rand(3, 4), p=torch.rand(3, 4)),
        "bmm": halves | dict(self=r(2, 3, 4).half(), mat2=r(2, 4, 5).half()),
        "elu_backward": dict(grad_output=r(3, 4), self_or_result=r(3, 4), is_result=False)
        | dict(alpha=2, scale=0.5, input_scale=3),
        "float_power": dict(self=r(3, 4).double().abs(), exponent=r(3, 4)),
        "mm": halves | dict(self=r(3, 4).half(), mat2=r(4, 5).half()),
        "batch_norm_elemt": dict(
            input=image, weight=r(4), bias=r(4), mean=r(4), invstd=r(4), eps=0.1
        ),
        "chain_matmul": dict(matrices=[r(2, 3), r(3, 4), r(4, 5)]),
        "cudnn_convolution": conv2d,
        "fft_fftfreq": dict(n=7, d=0.5),
        "fft_rfftfreq": dict(n=7, d=0.5),
        "frobenius_norm": dict(self=r(3, 4, 5), dim=[0, 2]),
        "index": dict(self=r(3, 4, 5), indices=[None, i([2, 0]), i([1, 4])]),
        "isin": dict(elements=i([1, 2]), test_elements=i([2, 5]), element=5, test_element=2),
        "linalg_cond": dict(self=r(3, 3), p="nuc"),
        "linalg_matrix_rank": dict(self=r(3, 4), input=r(3, 4), tol=0.9),
        "linalg_norm": dict(self=r(3, 4), ord="nuc"),
        "linalg_pinv": dict(self=r(3, 4), rcond=0.4),
        "searchsorted": dict(sorted_sequence=i([3, 1, 5]), self=i([4, 0]), sorter=i([1, 0, 2])),
        "mkldnn_adaptive_avg_pool2d": dict(self=image, output_size=[3, 3]),
        "normal": dict(self=r(3, 4), mean=2.0, std=3.0),
        "norm": dict(self=r(3, 4), p=3, dim=[1], keepdim=True, dtype=torch.float64),
        "nuclear_norm": dict(self=r(3, 4), dim=[0, 1]),
        "random": {"self": torch.zeros(3, 4), "from": -5, "to": 9},
        "randperm": dict(n=9),
        "range": dict(start=1, end=5, step=0.5),
        "set": dict(self=r(3, 4), source=r(3, 4), storage_offset=0, size=[3, 4], stride=[1, 3]),
        "slogdet": dict(self=r(2, 3, 3)),
        "slow_conv3d": conv3d,
        "slow_conv3d_forward": conv3d,
        "slow_conv_transpose2d": conv2d | dict(weight=r(4, 3, 3, 3)),
        "slow_conv_transpose3d": conv3d,
        "split_copy": dict(self=r(5, 4), split_size=2),
        "thnn_conv2d": conv2d,
    }


@functools.cache
def all_calls():
    torch.manual_seed(SEED)
    calls = recorded_calls({entry["aten_name"].removesuffix("_") for entry in ENTRIES})
    for stem, arguments in written_calls().items():
        calls.get(stem, []).insert(0, arguments)
    return calls


def inputs_of(entry):
    return [p for p in entry["params"] if not p["is_out"]]


def plain(spelling):
    return re.sub(r"\([a-z][^)]*\)|\[\d\]|\[\]|Sym", "", spelling).lower()


def reference_overload(entry):
    """The overload with the inputs of `entry` that is not the `out` form which we call."""
    names = [entry["aten_name"], OTHER_FUNCTIONAL_NAMES.get(entry["aten_name"])]
    packets = [getattr(torch.ops.aten, name) for name in names if name]
    wanted = [plain(f"{p['type']} {p['name']}") for p in inputs_of(entry)]
    fitting = []
    for overload in (getattr(p, name) for p in packets for name in p.overloads()):
        arguments = overload._schema.arguments
        text = re.sub(r" self\b", " input", plain(str(overload._schema).partition("(")[2]))
        has_inputs = all(re.search(re.escape(w) + r"\b", text) for w in wanted)
        if has_inputs and overload.name() in DISPATCHED and not any(a.is_out for a in arguments):
            fitting.append((len(arguments), overload))
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else None


def adapt(value, param):
    """Lets the arguments of one overload serve its siblings, which trade tensors for numbers."""
    if param["type"] in ("Scalar", "Scalar?", "float") and torch.is_tensor(value):
        return value.flatten()[0].item()
    if param["type"] in ("Tensor", "Tensor?") and isinstance(value, int | float):
        return torch.tensor(value)
    return list(value) if isinstance(value, tuple) else value


def run_torch(entry, overload, call, device):
    arguments = {a.name: a for a in overload._schema.arguments}
    if "training" in arguments and "running_mean" in call.keys() - arguments.keys():
        raise ValueError("torch crashes on a batch norm in inference without its statistics")
    spelled, inputs = {}, {}
    for param in inputs_of(entry):
        name = param["name"]
        spelled[name] = aten_name = "self" if name == "input" and "self" in arguments else name
        if aten_name not in call and not arguments[aten_name].has_default_value():
            raise KeyError(aten_name)
        inputs[name] = adapt(call.get(aten_name, arguments[aten_name].default_value), param)
        if param["type"].startswith("ScalarType") and isinstance(inputs[name], int):
            raise TypeError("the dispatcher's number for a dtype")
    changed = clone(inputs, device)
    hidden = {"device": device, "output_mask": [True] * 3}
    placed = {name: hidden[name] for name in hidden if name in arguments and name not in inputs}
    torch.manual_seed(SEED)
    result = overload(**{spelled[name]: value for name, value in changed.items()}, **placed)
    results = list(result) if isinstance(result, tuple) else [result]
    return Sample(clone(inputs, device), changed, results[: len(entry["params"]) - len(inputs)])


def samples(entry, device):
    """A few samples of one schema, or the reason why torch itself gives none."""
    overload = reference_overload(entry)
    calls = all_calls()[entry["aten_name"].removesuffix("_")]
    found, reason = [], ""
    for call in calls[:40] if overload else ():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                sample = run_torch(entry, overload, call, device)
        except (KeyError, IndexError, RuntimeError, TypeError, ValueError) as error:
            reason = reason or f"torch: {str(error).splitlines()[0][:120]}"
        else:
            found.append(sample)
        if len(found) == 3 * SAMPLES_PER_SCHEMA:
            break
    # Some samples are empty or scalar. Keep the largest, a middling one and the smallest.
    found.sort(key=lambda s: -sum(t.numel() for t in tree_leaves(s.inputs) if torch.is_tensor(t)))
    return found[:: max(1, (len(found) - 1) // (SAMPLES_PER_SCHEMA - 1))][
        :SAMPLES_PER_SCHEMA
    ], reason
