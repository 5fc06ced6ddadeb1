"""Our operators inside a loaded `transformers` model.

    from infini.ops.transformers import accelerate
    print(accelerate(model))

It replaces the `forward` of single modules, as `transformers` does for kernels from its hub. No
class or config is changed, and no weight unless `quantize` asks for it. Importing this also
registers "infini" as an implementation of attention, and of experts.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel

from infini import ops
from infini.ops import _rounding
from infini.ops.transformers import _mxfp4, _operands, _plan, _quantized, _replace
from infini.ops.transformers._kinds import KINDS

__all__ = ["Acceleration", "accelerate"]


@dataclass
class Acceleration:
    """What `accelerate` did. Print it for a summary; as a context manager it undoes on exit."""

    replaced: dict[str, str]
    """The kind of each replaced module, by the module's name."""
    skipped: dict[str, str]
    """Why each other module was left alone, by its name. Embeddings and containers are left out."""
    _changed: list[nn.Module] = field(repr=False)
    quantized: dict[str, str] = field(default_factory=dict)
    """The format of each quantized linear or module of experts, by its name."""
    unquantized: dict[str, str] = field(default_factory=dict)
    """Why `quantize` left such a module of a decoder layer in floats, by its name."""

    def undo(self) -> None:
        """Gives the model its own code back. Quantized weights become floats, but stay rounded."""
        for module in self._changed:
            _quantized.restore(module)
            _replace.restore(module)
        self._changed = []

    def __str__(self) -> str:
        counts = Counter(self.replaced.values())
        lines = ["replaced: " + ", ".join(f"{count} {kind}" for kind, count in counts.items())]
        for heading in ("quantized", "unquantized", "skipped"):
            counts = Counter(getattr(self, heading).values())
            lines += [f"{heading} {count}: {what}" for what, count in counts.items()]
        return "\n".join(lines)

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _check(model: PreTrainedModel, quantize: str | None) -> None:
    if not (isinstance(model, nn.Module) and hasattr(model, "dtype") and hasattr(model, "device")):
        raise ValueError(
            f"accelerate: model must be a transformers model, got {type(model).__name__}"
        )
    if model.dtype not in _operands.DTYPES:
        raise ValueError(f"accelerate: model must be fp32, fp16 or bf16, got {model.dtype}")
    if not ops.Linear.active_implementation_indices(model.device.type):
        raise ValueError(f"accelerate: model is on {model.device}, where this build has no kernels")
    if any(_replace.is_replaced(module) for module in model.modules()):
        raise ValueError("accelerate: model is already accelerated")
    if quantize is None:
        return
    complaint = _rounding.complaint_about(quantize, model.device.type)
    if complaint and quantize != _mxfp4.FORMAT:
        raise ValueError(f"accelerate: quantize {complaint}")
    if getattr(model, "is_quantized", False):
        raise ValueError(
            f"accelerate: quantize must be None for a quantized model, got {quantize!r}"
        )
    if not _quantized.candidates(model):
        raise ValueError(
            f"accelerate: quantize must be None for {type(model).__name__}, which has no decoder "
            f"layers that we know, got {quantize!r}"
        )


def accelerate(model: PreTrainedModel, *, quantize: str | None = None) -> Acceleration:
    """Runs a model's products, norms, MLPs, attention, experts, convolutions and recurrent layers
    on our kernels, for inference: a backward pass through them raises. It takes any model, replaces
    the modules whose code it knows, and leaves the rest.

    `quantize` is "int4", "int8", "fp8", a format of `quantize_weight`, or for experts "mxfp4". It
    rounds the matrices of the decoder layers and frees their floats, which nothing brings back.
    """
    _check(model, quantize)
    kinds, skipped = _plan.plan(model)
    modules = {name: model.get_submodule(name) for name in kinds}
    replaced = {name: KINDS[kind].label for name, kind in kinds.items()}
    done = Acceleration(replaced, skipped, list(modules.values()))
    if quantize is not None:
        done.quantized, done.unquantized = _quantized.quantize(model, kinds, quantize)
    for name, module in modules.items():
        if name not in done.quantized:
            _replace.replace(module)
    return done
