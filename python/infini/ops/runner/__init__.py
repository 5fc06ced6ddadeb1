"""The small engine behind `python -m infini.ops generate`: a worked example, not a public API.

Start with `model` (the forward pass) and `engine` (the paged cache, sampling and the CUDA graph).
The other modules read checkpoints and allocate memory.
"""
