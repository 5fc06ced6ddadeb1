"""Softmax along a dimension, scaled or under a causal mask."""
