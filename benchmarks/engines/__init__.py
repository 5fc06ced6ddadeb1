"""Whole models in vLLM, with and without our plug-in."""
