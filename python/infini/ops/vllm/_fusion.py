"""The graph pass that joins neighbouring operators of ours into one launch."""

from typing import Any

import torch
from torch.fx import Graph
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import VllmConfig

from infini.ops.vllm._graph import (
    call_that_wrote,
    is_call,
    retarget,
)
from infini.ops.vllm._rotary_fusion import rotate_into_the_cache


def _gate_the_product(gate: Any) -> None:
    """`linear` and `silu_and_mul`."""
    if not is_call(gate, "silu_and_mul"):
        return
    if product := call_that_wrote(gate.kwargs["input"], "linear"):
        arguments = {**product.kwargs, "out": gate.kwargs["out"]}
        retarget(gate, torch.ops.infini.linear_silu_and_mul.default, arguments)


_RULES = (_gate_the_product, rotate_into_the_cache)


class _Fusion(InductorPass):
    def __call__(self, graph: Graph) -> None:
        for rule in _RULES:
            for node in list(graph.nodes):
                rule(node)
            graph.eliminate_dead_code()


class PassManager(PostGradPassManager):
    def configure(self, config: VllmConfig) -> None:
        super().configure(config)
        self.add(_Fusion())
        if config.device_config.device_type == "cpu":
            # That pass is for vLLM's kernels, and fails where they are missing.
            self.fix_functionalization = self.post_cleanup
