"""What changes when `scripts/check_gpu_sanitizers.sh` runs the tests."""

import os

_TOOL = os.environ.get("INFINI_OPS_TEST_SANITIZER")
IS_ACTIVE = _TOOL is not None


def repeats(count):
    """How often to try for a race to strike. A sanitizer sees it without that, and is slow."""
    return 1 if IS_ACTIVE else count


def threads(count):
    """racecheck loses track of launches that threads make at once, or hangs."""
    return 1 if _TOOL == "racecheck" else count


def past_a_grid_dimension():
    """A batch too large for `gridDim.y`. racecheck checks each block alone, so it needs fewer."""
    return 1024 if _TOOL == "racecheck" else 70000
