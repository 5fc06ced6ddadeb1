"""Finds where PyTorch keeps a tensor's lazy negation and conjugation.

DLPack drops both, so every tensor must be asked. But `is_neg()` releases the GIL, and three of
those cost as much as the rest of a call. The extension module therefore reads the tensor's dispatch
keys from the place found here, and asks only if a flag is set or the search failed.
"""

import ctypes
import sys

_WORD = ctypes.sizeof(ctypes.c_uint64)
_IMPL_BYTES = 24 * _WORD  # The keys are the last member of a `TensorImpl`, at 176 in torch 2.11.


def _offset_of(words: dict[int, int], limit: int) -> int:
    """The first offset at which each address in `words` holds its word."""
    for offset in range(0, limit, _WORD):
        if all(ctypes.c_uint64.from_address(at + offset).value == w for at, w in words.items()):
            return offset
    raise LookupError


def locate() -> tuple[int, int, int] | None:
    """The offsets of the `TensorImpl*` in a tensor and of the keys in that, and the flags' bits."""
    torch = sys.modules["torch"]
    try:
        plain = torch.empty(1, dtype=torch.complex64, device="cpu")
        samples = plain, torch._neg_view(plain), plain.conj()
        keys = [torch._C._dispatch_keys(tensor).raw_repr() for tensor in samples]
        impl = _offset_of({id(t): t._cdata for t in samples}, torch._C.TensorBase.__basicsize__)
        where = _offset_of({t._cdata: k for t, k in zip(samples, keys, strict=True)}, _IMPL_BYTES)
    except (AttributeError, LookupError, RuntimeError, TypeError):
        return None
    negated, conjugated = keys[1] & ~keys[0], keys[2] & ~keys[0]
    if negated.bit_count() != 1 or conjugated.bit_count() != 1:
        return None
    return impl, where, negated | conjugated
