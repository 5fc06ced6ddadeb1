"""Reading and changing Inductor's graph, in which no node changes its arguments.

So a call of one of our operators is wrapped: an `auto_functionalized` node has its arguments by
name, and items 1, 2 and so on of that node are the tensors that it writes.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node, map_arg
from vllm.compilation.passes.ir.utils import get_ir_op

from infini.ops.vllm._norms import PROVIDER

_SPLIT = torch.ops.aten.split_with_sizes.default
_RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_reshape(node: Node | None) -> bool:
    return node is not None and node.target in _RESHAPES


def before_reshapes(node: Any) -> Any:
    """The tensor that `node` is a reshape of, as far back as nothing else uses the steps."""
    while is_reshape(node) and only_user(node):
        node = node.args[0]
    return node


def call_that_wrote(node: Any, name: str) -> Any:
    """The call of our operator `name` that wrote `node`, if nothing else reads that. Or `None`."""
    if node.target is operator.getitem and only_user(node) and is_call(node.args[0], name):
        return node.args[0]
    return None


def is_call(node: Any, name: str) -> bool:
    return node.target is auto_functionalized and node.args[0]._schema.name == f"infini::{name}"


class Norm(NamedTuple):
    input: Node
    weight: Node | None
    eps: float
    weight_bias: float = 0.0
    residual: Node | None = None
    sums: tuple[Node, ...] = ()  # What reads as `input + residual`.


def _will_be_ours(node: Any, target: Any) -> bool:
    """Whether `node` calls that operator of vLLM's IR, and would be lowered to our kernel."""
    if node.target is not target:
        return False
    values = map_arg(node.args, lambda each: each.meta["val"])
    return bool(get_ir_op(node).dispatch(*values).provider == PROVIDER)


def norm_that_wrote(normed: Any) -> Norm | None:
    """The norm of ours that wrote `normed`, if only one node reads that."""
    if not only_user(normed):
        return None
    if call := call_that_wrote(normed, "rms_norm"):
        named = call.kwargs
        return Norm(named["input"], named["weight"], named["eps"], named.get("weight_bias", 0.0))
    if _will_be_ours(normed, torch.ops.vllm_ir.rms_norm.default):
        return Norm(*normed.args[:3])
    if normed.target is not operator.getitem or normed.args[1] != 0:
        return None
    call = normed.args[0]
    if not _will_be_ours(call, torch.ops.vllm_ir.fused_add_rms_norm.default):
        return None
    input, residual, weight, eps = call.args[:4]
    sums = tuple(item for item in call.users if item is not normed)
    if any(item.args[1] != 1 for item in sums):
        return None
    return Norm(input, weight, eps, residual=residual, sums=sums)


def retarget(call: Node, overload: Any, arguments: dict[str, Any]) -> None:
    """Makes `call` one of another operator, which writes the same tensors in the same order."""
    call.args, call.kwargs = (overload,), arguments
    call.meta.pop("eager_input_vals", None)


def _is_fresh(node: Any) -> bool:
    """Whether `node` has memory of its own."""
    source = node.args[0] if node.target is operator.getitem else node
    # vLLM removes a clone unless it sees a write to it, and it does not look through views.
    return source.target is auto_functionalized or (
        isinstance(source.target, torch._ops.OpOverload)
        and source.target is not torch.ops.aten.clone.default
        and not any(result.alias_info for result in source.target._schema.returns)
    )


def is_disposable(node: Any) -> bool:
    """Whether the one user of `node` may overwrite it, since no other node sees that memory."""
    if not only_user(node):
        return False
    if node.target is not operator.getitem or node.args[0].target is not _SPLIT:
        return _is_fresh(node)
    # The graph repeats a split for each part that it reads.
    split, index = node.args
    whole = split.args[0]
    if not _is_fresh(whole) or any((s.target, s.args) != (_SPLIT, split.args) for s in whole.users):
        return False
    return [part for each in whole.users for part in each.users if part.args[1] == index] == [node]


def insert(before: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """A new node, with the fake value that later passes expect."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, keywords)
    values, named_values = map_arg((arguments, keywords), lambda each: each.meta["val"])
    fake_mode: Any = detect_fake_mode((values, named_values))
    with fake_mode:
        node.meta["val"] = target(*values, **named_values)
    return node
