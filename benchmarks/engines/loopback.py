"""Keeps vLLM to this machine, for tests and benchmarks. Import it before vLLM.

Left alone, vLLM probes an outside address, sends statistics, and has its ranks meet at a TCP store
that listens on every interface. With these executors they meet in a file.
"""

import os
import tempfile

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
os.environ.update(ENVIRONMENT)

from vllm.v1.executor import multiproc_executor, uniproc_executor  # noqa: E402


def _rendezvous() -> str:
    return f"file://{tempfile.mkdtemp(prefix='vllm-')}/store"


class OneProcess(uniproc_executor.UniProcExecutor):
    def _distributed_args(self) -> tuple[str, int, int]:
        return _rendezvous(), 0, 0


class Processes(multiproc_executor.MultiprocExecutor):
    def _init_executor(self) -> None:
        multiproc_executor.get_open_port = lambda: 0
        multiproc_executor.get_distributed_init_method = lambda host, port: _rendezvous()
        super()._init_executor()
