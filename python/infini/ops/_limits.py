"""The operators' limits and constants, for code that must know of them before it calls."""

MAX_HEAD_DIM = 576  # Of the attention operators.
MAX_DELTA_RULE_HEAD_DIM = 256
MIN_CAUSAL_CONV_WIDTH, MAX_CAUSAL_CONV_WIDTH = 2, 8
MAX_EXPERTS = 4096  # Of the routing operators, and of `fused_experts`.
FP8_BLOCK = 128  # The side of a block of fp8 weights with one scale.
SCORES_AS_GIVEN, SIGMOID_SCORES = 0, 1  # As `grouped_topk` numbers its scoring functions.
