"""What every engine on the CPU imports, for a fork server to import once."""

import benchmarks.engines.loopback  # noqa: F401

# isort: split
import vllm.entrypoints.llm
import vllm.plugins
import vllm.v1.worker.cpu_worker

vllm.plugins.load_general_plugins()
