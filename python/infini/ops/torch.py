"""Importing this module registers every native operator as `torch.ops.infini.<name>`.

The definitions derive from the operators' schemas. Every operator returns nothing and declares the
arguments it changes, so `torch.compile` needs no shape rules for them. An ordinary call from
Python takes a shortcut past the dispatcher: see `src/python/torch_shortcut.h`.
"""

import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from infini import ops
from infini.ops import _core, _declarations
from infini.ops._declarations import Parameter, Schema

__all__: list[str] = []

_LIBRARY = torch.library.Library("infini", "FRAGMENT")


def _tensors(arguments: Iterable[object]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, list):
            yield from _tensors(argument)


def wants_gradient(arguments: Iterable[object]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(arguments))


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent, as it may under `no_grad` too."""
    return forward_ad._current_level >= 0


def _refuse_gradient(name: str) -> NoReturn:
    raise ops.UnsupportedError(
        f"{name} has no gradient: infini.ops is for inference. "
        "Run it under torch.no_grad() and without dual tensors, or use PyTorch's own operators"
    )


class _NoGradient(torch.autograd.Function):
    """Ties an output to the inputs by a node that raises, where autograd would see a constant."""

    @staticmethod
    def forward(context: Any, out: torch.Tensor, name: str, *inputs: torch.Tensor) -> torch.Tensor:
        context.operator = name
        context.mark_dirty(out)
        return out

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        _refuse_gradient(context.operator)


# In these schemas the plain name takes the defaults up to the one given here, and `short` none.
# Saved programs hold those names. The list is closed: other schemas follow `_overloads`.
_PLAIN_NAME_ENDS_WITH = {
    "add": "alpha",
    "add_rms_norm": "eps",
    "cat": "dim",
    "embedding": "sparse",
    "embedding.input_first": "sparse",
    "flash_attn_varlen_func": "return_attn_probs",
    "flash_attn_varlen_func.upstream": "block_table",
    "flash_attn_with_kvcache": "return_softmax_lse",
    "flash_attn_with_kvcache.one_length": "return_softmax_lse",
    "linear": "bias",
    "linear_silu_and_mul": "bias",
    "rms_norm": "eps",
    "scaled_dot_product_attention": "enable_gqa",
}


def _overloads(schema: Schema) -> Iterator[tuple[str, list[Parameter]]]:
    """PyTorch allows defaults only at the end, so those before the outputs become overloads.

    The schema's own name leaves them all out, and `with_<name>` takes them up to that one. Hence a
    schema that gains one more keeps every overload that it had. A schema that is named after one of
    these parameters always takes it: without, it would repeat another, which PyTorch cannot hold.
    """
    full_name = schema.text.partition("(")[0]
    overload = full_name.partition(".")[2]
    required = max(i for i, parameter in enumerate(schema.parameters) if not parameter.default) + 1
    head, tail = schema.parameters[:required], schema.parameters[required:]
    defaults = [parameter.name for parameter in head if parameter.default]

    def taking(count: int) -> list[Parameter]:
        kept = [p._replace(default="") for p in head if p.name not in defaults[count:]]
        return [*kept, *tail]

    plain = 0
    if full_name in _PLAIN_NAME_ENDS_WITH:
        plain = defaults.index(_PLAIN_NAME_ENDS_WITH[full_name]) + 1
    elif overload in defaults:
        plain = defaults.index(overload) + 1
    yield overload, taking(plain)
    if full_name in _PLAIN_NAME_ENDS_WITH:
        yield f"{overload}_short".lstrip("_"), taking(0)
    for count in range(plain + 1, len(defaults) + 1):
        yield f"{overload}_with_{defaults[count - 1]}".lstrip("_"), taking(count)


def _torch_parameters(parameters: Sequence[Parameter]) -> str:
    """Our alias sets say what may overlap. PyTorch's would promise that it does, so they go."""
    letters = iter(string.ascii_lowercase)
    texts = []
    for parameter in parameters:
        kind = parameter.plain_type.replace("int", "SymInt")
        if parameter.is_mutable:
            kind = kind.replace("Tensor", f"Tensor({next(letters)}!)")
        texts.append(f"{kind} {parameter.name}" + (parameter.default and f"={parameter.default}"))
    return ", ".join(texts)


def _kernel(name: str, parameters: Sequence[Parameter]) -> Callable[..., None]:
    keywords = [parameter.name for parameter in parameters]

    def run(*arguments: object) -> None:
        # PyTorch drops trailing arguments that equal their defaults.
        getattr(ops, name)(**dict(zip(keywords, arguments, strict=False)))

    return run


def _autograd_kernel(
    name: str, overload: str, parameters: Sequence[Parameter]
) -> Callable[..., None]:
    mutable = [i for i, parameter in enumerate(parameters) if parameter.is_mutable]

    def run(keys: torch.DispatchKeySet, *arguments: object) -> None:
        changed = list(_tensors(arguments[i] for i in mutable if i < len(arguments)))
        if in_forward_mode() and any(
            forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors(arguments)
        ):
            _refuse_gradient(name)
        if wants_gradient(arguments):
            inputs = [tensor for tensor in _tensors(arguments) if tensor.requires_grad]
            tie: Callable[..., object] = _NoGradient.apply
            for out in changed:
                if out.is_floating_point() or out.is_complex():
                    tie(out, name, *[tensor for tensor in inputs if tensor is not out])
        else:
            torch.autograd.graph.increment_version(changed)
        operator = getattr(getattr(torch.ops.infini, name), overload or "default")
        with torch._C._AutoDispatchBelowAutograd():
            operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return run


def _register(name: str, overload: str, parameters: Sequence[Parameter]) -> str:
    """Returns the schema as PyTorch has it."""
    full_name = f"{name}.{overload}" if overload else name
    schema = f"{full_name}({_torch_parameters(parameters)}) -> ()"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(full_name, _kernel(name, parameters), "CompositeExplicitAutograd")
    _LIBRARY.impl(full_name, lambda *arguments: None, "Meta")
    _LIBRARY.impl(
        full_name, _autograd_kernel(name, overload, parameters), "Autograd", with_keyset=True
    )
    return schema


# The dispatch keys at which another library's kernel would get the calls of plain tensors.
_FREE_KEYS = ["ADInplaceOrView", "BackendSelect"] + [
    layer + device
    for layer in ("", "Autograd", "Autocast")
    for device in ("CPU", "CUDA", "PrivateUse1")
]


def _add_shortcut(target: Any, name: str, schemas: list[str]) -> None:
    """`target` is an operator or one of its overloads. Either hands its calls to its `_op`."""
    full_names = [schema.partition("(")[0] for schema in schemas]
    rivals = {f"infini/{full_name}/{key}" for full_name in full_names for key in _FREE_KEYS}
    shortcut = _core.make_torch_shortcut(name, schemas, target._op, torch.library._impls, rivals)
    shortcut.__module__ = target._op.__module__
    target._op = shortcut


def _add_shortcuts(name: str, schemas: dict[str, str]) -> None:
    packet = getattr(torch.ops.infini, name)
    for overload, schema in schemas.items():
        _add_shortcut(getattr(packet, overload), name, [schema])
    _add_shortcut(packet, name, [schemas[overload] for overload in packet.overloads()])
    # TorchScript knows an operator by the identity of that function.
    torch.jit._builtins._register_builtin(packet._op, f"infini::{name}")


def _register_all() -> None:
    for declaration in _declarations.native().values():
        overloads = [each for schema in declaration.schemas for each in _overloads(schema)]
        # PyTorch tries overloads in this order and prints the argument that did not fit. Printing a
        # tensor waits for its GPU, so of two overloads the one that wants a tensor comes first.
        overloads.sort(key=lambda each: ["Tensor" not in parameter.type for parameter in each[1]])
        schemas = {
            overload or "default": _register(declaration.name, overload, parameters)
            for overload, parameters in overloads
        }
        _add_shortcuts(declaration.name, schemas)


_register_all()
