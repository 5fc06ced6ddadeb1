"""Watching what reaches PyTorch's dispatcher."""

import copy

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import infini.ops.torch  # noqa: F401


class Calls(TorchDispatchMode):
    """Collects the calls of our operators, with their arguments as they were before."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "infini":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.clone, args)))
        return operator(*args, **(kwargs or {}))


def assert_traces_with_unknown_sizes(function, args, kwargs, known=()):
    """Every size of every tensor, but the keywords in `known`, is a symbol that depends on data.

    A branch on one raises. With the real sizes put in, the results have the real shapes.
    """
    environment, real_sizes = ShapeEnv(), {}

    def unknown(size):
        symbol = environment.create_unbacked_symint()
        torch._check(symbol >= 0)
        real_sizes[symbol.node.expr] = size
        return symbol

    def fake(tensor):
        return torch.empty([unknown(size) for size in tensor.shape], dtype=tensor.dtype)

    def real(size):
        return size if isinstance(size, int) else int(size.node.expr.xreplace(real_sizes))

    def shapes(results):
        tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
        return [[real(size) for size in tensor.shape] for tensor in tensors]

    with FakeTensorMode(shape_env=environment):
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        fake_kwargs |= {x: torch.empty(kwargs[x].shape, dtype=kwargs[x].dtype) for x in known}
        traced = function(*fake_args, **fake_kwargs)
    assert shapes(traced) == shapes(function(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
