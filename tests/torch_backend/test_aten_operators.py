"""Every allowlisted operator through slot 8, against torch."""

import collections
import dataclasses

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import infini.ops
from infini.ops import _torch_backend
from tests.torch_backend.aten_samples import ENTRIES, SEED, inputs_of, samples
from tests.torch_backend.opinfo_calls import clone

ATEN = 8
MARGIN = 64
POISON = 0x5A

NEEDS_OTHER_LAYOUT = {
    "hspmm": "takes a sparse tensor, and ours are strided",
    "sparse_sampled_addmm": "takes a sparse tensor, and ours are strided",
    "sspaddmm": "takes a sparse tensor, and ours are strided",
    "mkldnn_adaptive_avg_pool2d": "takes a tensor in oneDNN's layout, and ours are strided",
}


def is_undefined(entry, output, sample):
    """Whether torch leaves the values of this result undefined."""
    if (entry["name"], output) == ("nll_loss2d_forward", "total_weight"):
        return sample.inputs["reduction"] == 0
    return entry["name"] == "empty"


BY_OPERATOR = collections.defaultdict(list)
for _entry in ENTRIES:
    BY_OPERATOR[_entry["name"]].append(_entry)


@dataclasses.dataclass
class Guarded:
    """An output full of poison, with more of it on both sides and between its elements."""

    buffer: torch.Tensor
    view: torch.Tensor

    @classmethod
    def like(cls, result, shape=None, step=1):
        shape = result.shape if shape is None else torch.Size(shape)
        count = shape.numel() * step
        size = (count + 2 * MARGIN) * result.element_size()
        buffer = torch.full([size], POISON, dtype=torch.uint8, device=result.device)
        inner = buffer.view(result.dtype)[MARGIN : MARGIN + count : step]
        return cls(buffer, inner.view(shape))

    def is_untouched(self):
        return bool((self.buffer == POISON).all())

    def has_intact_margins(self):
        size = self.view.element_size()
        self.buffer.as_strided(
            [*self.view.shape, size],
            [*(stride * size for stride in self.view.stride()), 1],
            MARGIN * size,
        ).fill_(POISON)
        return self.is_untouched()


def call(entry, inputs, outputs):
    torch.manual_seed(SEED)
    getattr(infini.ops, entry["name"])(*inputs, *outputs, implementation_index=ATEN)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True)


def spread(value):
    """The same values with gaps between them, and the last dimension outermost."""
    if not torch.is_tensor(value) or value.ndim == 0:
        return value
    memory = value.new_zeros(*reversed(value.shape), 2)[..., 0]
    return memory.permute(*reversed(range(value.ndim))).copy_(value)


def is_random(entry):
    """Then it draws in the order of memory, and other numbers for another dtype."""
    packet = getattr(torch.ops.aten, entry["aten_name"])
    overloads = (getattr(packet, name) for name in packet.overloads())
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


# A result of these rightly depends on how the input lies in memory, such as the LU factors of a
# matrix or of its transpose.
READS_LAYOUT = {"as_strided_copy", "set", "internal_linalg_det", "internal_linalg_slogdet"}


def check_results(entry, sample, order, step=1):
    inputs = clone(sample.inputs)
    if step > 1 and entry["name"] not in READS_LAYOUT and not is_random(entry):
        inputs = tree_map(spread, inputs)
    guarded = tree_map(lambda result: Guarded.like(result, step=step), sample.results)
    outputs = tree_map(lambda g: g.view, guarded)
    call(entry, [inputs[name] for name in order], outputs)
    names = [p["name"] for p in entry["params"] if p["is_out"]]
    for name, actual, expected in zip(names, outputs, sample.results, strict=True):
        if not is_undefined(entry, name, sample):
            assert_same(actual, expected)
    assert all(g.has_intact_margins() for g in tree_leaves(guarded))
    for name, value in inputs.items():
        if torch.is_tensor(value) and value.dtype != torch.float8_e4m3fn:
            assert_same(value, sample.changed[name])


def tensors_first(entry):
    siblings = [p for e in BY_OPERATOR[entry["name"]] for p in inputs_of(e)]
    places = {p["schema_index"] for p in siblings if "Tensor" in p["type"]}

    def is_first(p):
        is_number = p["type"].rstrip("?") in ("Scalar", "float", "int")
        return "Tensor" in p["type"] or (is_number and p["schema_index"] in places)

    return [p["name"] for p in sorted(inputs_of(entry), key=lambda p: not is_first(p))]


def wrong_shapes(shape):
    """Shapes that a careless kernel would broadcast into, overrun, or take for the right one."""
    yield [2, *shape]
    if shape:
        yield [*shape[:-1], shape[-1] + 1]
    if shape.numel() > 1:
        yield [1] * len(shape)
        yield [0]
    if len(shape) > 1:
        yield [shape.numel()]


# These write a sequence, and torch gives it any shape with that many elements.
ANY_SHAPE = {"arange", "linspace", "logspace", "range"}


def check_wrong_shapes(entry, sample):
    results, structure = torch.utils._pytree.tree_flatten(sample.results)
    for wrong, result in enumerate(results):
        if entry["name"] == "log_sigmoid_forward" and wrong == 1 and result.is_cuda:
            continue  # Only the CPU uses this buffer.
        for shape in wrong_shapes(result.shape):
            if entry["name"] in ANY_SHAPE and torch.Size(shape).numel() == result.numel():
                continue
            guarded = [
                Guarded.like(r, shape if i == wrong else None) for i, r in enumerate(results)
            ]
            outputs = structure.unflatten([g.view for g in guarded])
            try:
                call(entry, clone(sample.inputs).values(), outputs)
            except (ValueError, IndexError):
                assert all(g.is_untouched() for g in guarded), f"wrote with output {wrong} {shape}"
            else:
                pytest.fail(f"took {shape} for output {wrong} of shape {list(result.shape)}")


def check_wider_out(entry, sample):
    """An fp64 `out` for an fp32 result is either refused untouched or right."""
    result = sample.results[0] if len(sample.results) == 1 else None
    if not torch.is_tensor(result) or result.dtype != torch.float32:
        return
    if is_random(entry) or is_undefined(entry, "out", sample):
        return
    out = Guarded.like(result.double())
    try:
        call(entry, clone(sample.inputs).values(), [out.view])
    except infini.ops.Error:
        assert out.is_untouched()
    else:
        torch.testing.assert_close(out.view.float(), result, equal_nan=True, rtol=1e-3, atol=1e-4)


def check_out_as_input(entry, sample):
    """Where an input could be the output, the call is either refused or right."""
    if len(sample.results) != 1 or not torch.is_tensor(result := sample.results[0]):
        return
    for name, value in sample.inputs.items():
        if torch.is_tensor(value) and (value.shape, value.dtype) == (result.shape, result.dtype):
            inputs = clone(sample.inputs)
            try:
                call(entry, inputs.values(), [inputs[name]])
            except ValueError as error:
                assert "overlap" in str(error)
                assert_same(inputs[name], value)
            else:
                assert_same(inputs[name], result)


def check_on_copy(entry, sample):
    inputs = clone(sample.inputs)
    out = Guarded.like(inputs["input"]).view
    call(entry, inputs.values(), [out])
    assert_same(out, sample.changed["input"])
    assert_same(inputs["input"], sample.inputs["input"])


def check_class(entry, sample):
    """Making the operator's object accepts a good call, and does not run it."""
    guarded = tree_map(Guarded.like, sample.results)
    operator = getattr(infini.ops, "".join(map(str.capitalize, entry["name"].split("_"))))
    inputs = clone(sample.inputs)
    operator(*inputs.values(), *tree_map(lambda g: g.view, guarded), implementation_index=ATEN)
    assert all(g.is_untouched() for g in tree_leaves(guarded))


def check_schema(entry, found):
    largest = found[0]
    if entry["name"] == "set" and list(largest.inputs) == ["input"]:
        # It would empty its input, and a borrowed tensor keeps its shape.
        with pytest.raises(ValueError, match=r"input must have shape \[0\]"):
            call(entry, largest.inputs.values(), [])
        return
    for sample in found:
        check_results(entry, sample, list(sample.inputs))
        check_results(entry, sample, tensors_first(entry), step=2)
    check_wrong_shapes(entry, largest)
    check_wider_out(entry, largest)
    check_out_as_input(entry, largest)
    check_class(entry, largest)
    if entry["aten_name"].endswith("_"):
        check_on_copy(entry, largest)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_operator_matches_torch(device, subtests, capsys):
    pytest.importorskip("expecttest")  # For torch's own samples.
    ran, left_out = collections.Counter(), {}
    for name, entries in BY_OPERATOR.items():
        if name in NEEDS_OTHER_LAYOUT:
            left_out[name] = NEEDS_OTHER_LAYOUT[name]
            continue
        for entry in entries:
            label = f"{name}({', '.join(p['type'] for p in entry['params'])})"
            with subtests.test(label):
                found, reason = samples(entry, device)
                if found:
                    check_schema(entry, found)
                    ran[name] += 1
                else:
                    assert reason.startswith("torch: Could not run"), reason
                    left_out[label] = f"torch has no kernel for {device}"
    with capsys.disabled():
        print(f"\n{len(ran)} ATen operators ({ran.total()} schemas) match torch on {device}")
        print(*(f"  not run: {name}: {reason}" for name, reason in left_out.items()), sep="\n")
    assert len(ran) >= 500


def test_every_listed_name_is_served_or_reported():
    served = {entry["aten_name"] for entry in ENTRIES}
    assert len(served | set(_torch_backend.missing_names())) == 546
