"""What code that never imports torch has to tell `torch.compile`."""

from collections.abc import Callable
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])


def assume_constant_result(function: _Function) -> _Function:
    """As the decorator of `torch.compiler`: a trace calls `function`, and does not look inside."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
