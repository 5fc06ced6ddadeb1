"""Executors whose ranks meet in a file. vLLM's use a store that listens on every interface."""

import tempfile

from vllm.v1.executor import multiproc_executor, uniproc_executor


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
