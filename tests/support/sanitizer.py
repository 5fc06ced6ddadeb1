"""What changes when `scripts/check_gpu_sanitizers.sh` runs the tests."""

import os

IS_ACTIVE = "INFINI_OPS_TEST_SANITIZER" in os.environ


def repeats(count):
    """How often to try for a race to strike. A sanitizer sees it without that, and is slow."""
    return 1 if IS_ACTIVE else count
