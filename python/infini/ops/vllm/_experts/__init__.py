"""Layers of experts: the router's product, the choice of experts, and `fused_experts`."""

from vllm.model_executor.layers.fused_moe import GateLinear, MoERunner, RoutedExperts

from infini.ops.vllm._experts import method, routing, runner


def register() -> None:
    GateLinear.register_oot(routing.InfiniGateLinear)
    RoutedExperts.register_oot(method.InfiniRoutedExperts)
    MoERunner.register_oot(runner.InfiniMoERunner)
    runner.define_operator()
