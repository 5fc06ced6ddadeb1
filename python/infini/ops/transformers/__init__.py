"""Our operators inside a loaded `transformers` model.

    from infini.ops.transformers import accelerate
    print(accelerate(model))

It replaces the `forward` of single modules, as `transformers` does for kernels from its hub. No
class, weight or config is changed. Importing this also registers the attention name "infini".
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel

from infini import ops
from infini.ops.transformers import _kinds, _operands, _replace

__all__ = ["Acceleration", "accelerate"]


@dataclass
class Acceleration:
    """What `accelerate` did. Print it for a summary; as a context manager it undoes on exit."""

    replaced: dict[str, str]
    """The kind of each replaced module, by the module's name."""
    skipped: dict[str, str]
    """Why a module was left alone, by its name."""
    _changed: list[nn.Module] = field(repr=False)

    def undo(self) -> None:
        """Gives the model its own code back."""
        for module in self._changed:
            _replace.restore(module)
        self._changed = []

    def __str__(self) -> str:
        counts = Counter(self.replaced.values())
        lines = ["replaced: " + ", ".join(f"{count} {kind}" for kind, count in counts.items())]
        reasons = Counter(self.skipped.values())
        return "\n".join(lines + [f"skipped {count}: {why}" for why, count in reasons.items()])

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _check(model: PreTrainedModel) -> None:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in _kinds.MODEL_TYPES:
        raise ValueError(
            f"accelerate: model must be of type {', '.join(_kinds.MODEL_TYPES)}, "
            f"got {model_type or type(model).__name__}"
        )
    if model.dtype not in _operands.DTYPES:
        raise ValueError(f"accelerate: model must be fp32, fp16 or bf16, got {model.dtype}")
    if not ops.Linear.active_implementation_indices(model.device.type):
        raise ValueError(f"accelerate: model is on {model.device}, where this build has no kernels")
    if any(_replace.is_replaced(module) for module in model.modules()):
        raise ValueError("accelerate: model is already accelerated")


def accelerate(model: PreTrainedModel) -> Acceleration:
    """Runs a Llama, Qwen2, Qwen3 or Mistral model's norms, rotary embedding, gated MLPs, products
    and attention on our kernels, for inference: a backward pass through them raises."""
    _check(model)
    modules = dict(model.named_modules())
    kinds = {name: kind for name, module in modules.items() if (kind := _kinds.kind_of(module))}
    skipped = {
        name: reason
        for name, kind in kinds.items()
        if (reason := _kinds.reason_to_skip(modules[name], kind))
    }
    # Foreign attention code may change the angles in place, which a compiled step cannot detect.
    if any(kinds[name] == "attention" for name in skipped):
        rotary = [name for name, kind in kinds.items() if kind == "rotary"]
        skipped = dict.fromkeys(rotary, "a skipped attention module reads its angles") | skipped

    replaced = {name: kind for name, kind in kinds.items() if name not in skipped}
    for name in replaced:
        _replace.replace(modules[name])
    return Acceleration(replaced, skipped, [modules[name] for name in replaced])
