"""vLLM engines for benchmarks and tests. Import this before vLLM, which it keeps to this machine.

Left alone, vLLM probes an outside address to learn its own, and sends statistics.
"""

import os

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
