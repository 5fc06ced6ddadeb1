"""Arithmetic, activations and copies."""
