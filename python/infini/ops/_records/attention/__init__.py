"""Attention over dense, packed and paged keys."""
