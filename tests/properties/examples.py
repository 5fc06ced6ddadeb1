"""Hypothesis as the source of the records' random calls."""

import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from infini.ops._records import Draw, TorchDevice


def random_examples(test):
    """Runs `test(data=...)` on a few fixed examples, or on `PROPERTY_EXAMPLES` fresh ones."""
    wanted = os.environ.get("PROPERTY_EXAMPLES")
    options = settings(
        max_examples=int(wanted or 8),
        derandomize=not wanted,
        print_blob=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return options(given(data=st.data())(test))


def draw_from(data, device):
    return Draw(lambda low, high: data.draw(st.integers(low, high)), TorchDevice(device))
