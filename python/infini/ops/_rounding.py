"""The formats behind `generate --quantize` and `accelerate(quantize=...)`."""

from infini.ops._packed import packed_row_size
from infini.ops.errors import Error

# docs/quantization.md has the perplexities behind these.
_FORMATS = {"int4": "int4_g128_{}_zp", "int8": "int8_g128_{}", "fp8": "fp8"}
# How the formats of `quantize_weight` begin. Others, such as `q4_k`, can only be read.
_PREFIXES = ("int4_", "int8_", "fp8_", "q8_0", "q4_0")
_WIDTH_OF_ANY_FORMAT = 256


def format_for(choice: str, dtype: str) -> str:
    """The format that `choice` means for a model of `dtype`. A format's own name means itself."""
    if choice not in _FORMATS:
        return choice
    return _FORMATS[choice].format("f16" if dtype == "float16" else "bf16")


def fits(format: str, k: int, device: str) -> bool:
    """Whether `format` can hold rows of `k` weights."""
    try:
        packed_row_size(format, 1, k, device)
    except Error:
        return False
    return True


def complaint_about(choice: object, device: str) -> str | None:
    """What is wrong with `choice`, to follow the name of the argument."""
    if isinstance(choice, str) and (
        choice in _FORMATS
        or (choice.startswith(_PREFIXES) and fits(choice, _WIDTH_OF_ANY_FORMAT, device))
    ):
        return None
    return f"must be {', '.join(_FORMATS)} or a format of quantize_weight, got {choice!r}"
