"""Rotary embeddings, and writes to a KV cache."""
