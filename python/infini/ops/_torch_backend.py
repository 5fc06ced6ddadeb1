"""The Python side of the PyTorch backend. Only `prepare` imports torch."""

import functools
import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infini.ops._declarations import Declaration

PACKAGE = Path(__file__).parent

# FlashAttention-2 keeps its KV-cache call out of torch's dispatcher, where the backend looks.
_KVCACHE_SCHEMA = (
    "flash_attn_with_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, "
    "Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_seqlens, "
    "Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, float softmax_scale, "
    "bool causal, int[] window_size, float softcap, bool rotary_interleaved, "
    "Tensor? alibi_slopes, int num_splits) -> (Tensor, Tensor)"
)

_lock = threading.Lock()
_libraries: list[object] = []  # A torch library lasts as long as its object.


@functools.cache
def record() -> dict[str, str]:
    """What the build wrote about the backend."""
    path = PACKAGE / "lib" / "torch_backend.txt"
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(line.split("=", 1) for line in lines)


def declarations() -> dict[str, Declaration]:
    """The operators that the backend serves, whether it is built or not. Some are native too."""

    def declare(name: str) -> Declaration:
        signatures = record().get(f"signatures.{name}", "").replace(";", "\n")
        return Declaration(name, (), f"{signatures}\n\nServed by the PyTorch backend.")

    return {name: declare(name) for name in record().get("operators", "").split()}


def adapted(name: str, function: Callable[..., None]) -> Callable[..., None]:
    """Lets `tensordot` take `dims` as a pair of lists, which no schema can express."""
    if name != "tensordot":
        return function

    @functools.wraps(function)
    def tensordot(*args: Any, **kwargs: Any) -> None:
        match (*args, *(kwargs.get(key) for key in ("a", "b", "dims")[len(args) :])):
            case (a, b, [[*dims_a], [*dims_b]], *rest):
                others = {key: kwargs[key] for key in kwargs.keys() - {"a", "b", "dims"}}
                function(a, b, dims_a, dims_b, *rest, **others)
            case _:
                function(*args, **kwargs)

    return tensordot


def missing_names() -> list[str]:
    """The allowlisted ATen names that the backend's torch lacks."""
    return record().get("missing", "").split()


def built_for() -> str | None:
    """The version of torch that the backend was built against, if it was built."""
    return record().get("version")


def _flash_attn_with_kvcache(*arguments: object) -> Any:
    provider = importlib.import_module("flash_attn.flash_attn_interface")
    keywords = (part.split()[-1] for part in _KVCACHE_SCHEMA.split(") ->")[0].split(","))
    named = dict(zip(keywords, arguments, strict=True))
    return provider.flash_attn_with_kvcache(**named, return_softmax_lse=True)


def prepare() -> str:
    """Runs before the core loads the backend, so that it meets this interpreter's torch.

    Returns what stands in the way, or an empty string.
    """
    try:
        import torch
    except (ImportError, OSError) as error:
        return (
            f"the PyTorch backend needs torch {built_for()}, which failed to import ({error}); "
            f"install it, or install another and run `python -m infini.ops build-torch`"
        )
    with _lock:
        if not _libraries:
            library: Any = torch.library.Library("infini_linked", "FRAGMENT")
            name = library.define(_KVCACHE_SCHEMA)
            library.impl(name, _flash_attn_with_kvcache, "CompositeExplicitAutograd")
            _libraries.append(library)
    return ""
