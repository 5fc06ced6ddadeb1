"""Attention for many queries, and for few."""
