"""The graph pass that joins neighbouring operators of ours into one launch."""

from torch.fx import Graph
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import VllmConfig

from infini.ops.vllm._product_fusion import (
    gate_the_product,
    quantize_in_the_gate,
    quantize_in_the_norm,
)
from infini.ops.vllm._rotary_fusion import rotate_into_the_cache

# The last one leaves calls that change their arguments, which the others do not expect.
_RULES = (gate_the_product, rotate_into_the_cache, quantize_in_the_gate, quantize_in_the_norm)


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
