"""A model in llama.cpp's format, shown under the names that transformers would give its parts."""

from infini.ops.runner.checkpoint.gguf.source import GgufCheckpoint

__all__ = ["GgufCheckpoint"]
