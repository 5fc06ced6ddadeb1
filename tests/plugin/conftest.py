"""These tests run in vLLM's own environment: `make test-vllm`."""

from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.plugin.engine")

collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]
