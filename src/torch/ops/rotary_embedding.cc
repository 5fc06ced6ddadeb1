#include "infini/ops/rotary_embedding.h"

#include "torch/primitives/primitives.h"
#include "torch/slots.h"

namespace infini::ops::torch_backend {
namespace {

bool TorchRotaryEmbedding(const Context& context, const RotaryEmbedding::Args& args) {
  return TorchRotateHeads(context, RotationOf(args));
}

[[maybe_unused]] const bool kRotaryEmbeddingAdded =
    AddKernel<RotaryEmbedding, TorchRotaryEmbedding>(kHandWrittenSlot, "TorchRotaryEmbedding",
                                                     kAllRotations);

}  // namespace
}  // namespace infini::ops::torch_backend
