"""The ATen calls that PyTorch's `OpInfo` samples make.

The samples are written for torch's Python functions. Running them under a dispatch mode shows the
ATen operators and arguments that they become, forward and backward.
"""

import collections
import contextlib
import itertools
import re
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES_PER_INFO = 6

# `OpInfo`s that lead to our operators under other names.
INDIRECT = re.compile(
    r"nn.functional.(.*pool.*|pad|interpolate|(un)?fold|rrelu|logsigmoid)|__getitem__"
)


def clone(tree, device=None):
    return tree_map_only(torch.Tensor, lambda t: t.detach().to(device, copy=True), tree)


class Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func._schema.name.removeprefix("aten::").removesuffix("_")
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if name in self.calls and all(t.layout == torch.strided for t in tensors):
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
            self.calls[name].append(clone(named | kwargs))
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if not torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
            return func(*args, **kwargs)
        with self:
            return func._op_dk(composite, *args, **kwargs)


def record(info, calls, with_backward):
    supported = info.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.cfloat) if d in supported), None)
    if dtype is None:
        return
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 5 * SAMPLES_PER_INFO))
    for sample in samples[:: -(-len(samples) // SAMPLES_PER_INFO) or 1]:
        for function in (info.op, *info.aliases):
            # Inference mode shows composite operators before autograd takes them apart.
            with torch.inference_mode(), Recorder(calls), contextlib.suppress(RuntimeError):
                function(clone(sample.input), *clone(sample.args), **sample.kwargs)
        if with_backward and info.supports_autograd:
            leaf = clone(sample.input).requires_grad_()
            result = tree_leaves(info.op(leaf, *sample.args, **sample.kwargs))[0]
            gradient = torch.randn_like(result)
            with Recorder(calls):
                result.backward(gradient)


def recorded_calls(stems):
    """Arguments by ATen's names for each of `stems`, those from its own `OpInfo` first."""
    from torch.testing._internal.common_methods_invocations import op_db

    own, incidental = collections.defaultdict(list), collections.defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in op_db:
            spellings = [info.name, info.aten_name, *(alias.name for alias in info.aliases)]
            names = {s.removeprefix("nn.functional.").replace(".", "_") for s in spellings}
            is_indirect = bool(INDIRECT.fullmatch(info.name))
            if is_indirect or names & stems:
                calls = {stem: [] for stem in stems}
                backward = {f"{name}_backward" for name in names}
                backward |= {f"_{name}_backward_data" for name in names}
                record(info, calls, is_indirect or bool(backward & stems))
                for stem, arguments in calls.items():
                    (own if stem in names else incidental)[stem] += arguments
    return {stem: own[stem] + incidental[stem] for stem in stems}
