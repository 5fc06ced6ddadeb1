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
/// In `int{4 or 8}_g{G}_{f16 or bf16}[_zp][_perm]` a weight is `(code - zero) * scale`, with a
/// scale of that dtype for each `G` weights of a row, or for the whole row if `G` is 0. `source` is
/// `"gptq"`, `"gptq_v2"`, `"awq"`, or `"plain"` for compressed-tensors, and gives the shapes of
/// `scales` and of the int32 `weight` and `zeros`. Without `_zp` the zero point is 8 or 128, and
/// `zeros` is ignored. With `_perm`, int32 `g_idx` `[k]` gives each column's group, and is a bad
/// index unless it is a permutation of `column / G`. Otherwise it is ignored.
///
/// These have the source `"plain"`:
///
/// - `fp8`: fp8 `weight`, with `scales` of one element or `[N, 1]`. They are fp32, fp16, bf16, or
///   uint8 `e` for `2^(e - 127)`.
/// - `fp8_g128`: the same, with `scales` `[ceil(N / 128) or N, ceil(k / 128)]`.
/// - `mxfp4`: uint8 `weight` `[N, k / 2]`, and uint8 exponents `[N, k / 32]` in `scales`.
/// - `nvfp4`: the same `weight`, fp8 `scales` `[N, k / 16]`, and an fp32 `global_scale` of one
///   element or `[N]`, which multiplies.
///
/// With the source `"gguf"`, `weight` alone holds the bytes of each row's blocks, for `q4_0`,
/// `q4_1`, `q5_0`, `q5_1`, `q8_0`, `q4_k`, `q5_k`, `q6_k`, `iq4_nl`, `iq4_xs` or `mxfp4`.
///
/// `k` and `G` are multiples of 32. But `k` is one of 256 for `q4_k`, `q5_k`, `q6_k` and `iq4_xs`,
/// of 16 for `nvfp4`, and anything for `fp8` and `fp8_g128`.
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
