#pragma once

#include "infini/ops/operator.h"

namespace infini::ops {

/// The last dimension of the uint8 tensor that holds an `[n, k]` weight in `format` on `device`.
/// It needs no such device to be present.
std::int64_t PackedRowSize(std::string_view format, std::int64_t n, std::int64_t k, Device device);

/// Packs a quantized `[N, k]` weight, as a checkpoint stores it, for `quantized_linear`.
///
/// `packed` is uint8 `[N, packed_row_size(format, N, k, device)]`, or `[E, N, ...]` for experts,
/// and then the other tensors have a leading `E` too. Each matrix of it is contiguous and aligned
/// to 16 bytes. Nothing is lost, and every byte is written. The bytes are opaque and for this
/// platform and version alone: store the checkpoint, not them.
///
/// `format` is `int4_g{G}_{f16 or bf16}[_zp]`: a weight is `(code - zero) * scale`, with a scale of
/// that dtype for each `G` weights of a row, or for the whole row if `G` is 0. `k` and `G` are
/// multiples of 32. Without `_zp` the zero point is 8, and `zeros` is ignored. So is `g_idx`, and
/// `global_scale` must be `None`.
///
/// `source` is `"gptq"`, `"gptq_v2"`, `"awq"`, or `"plain"` for compressed-tensors. It gives the
/// shapes of `weight` and `zeros`, which are int32, and of `scales`.
struct PackWeight : Operator<PackWeight> {
  static constexpr std::string_view kSchemas[] = {
      "pack_weight(Tensor weight, Tensor? scales, Tensor? zeros, Tensor? g_idx, "
      "Tensor? global_scale, str source, str format, int k, Tensor(a!) packed) -> ()"};

  struct Args {
    Tensor weight;
    std::optional<Tensor> scales;
    std::optional<Tensor> zeros;
    std::optional<Tensor> g_idx;
    std::optional<Tensor> global_scale;
    std::string_view source;
    std::string_view format;
    std::int64_t k;
    Tensor packed;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);
};

}  // namespace infini::ops
