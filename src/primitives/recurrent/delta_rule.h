#pragma once

// A call of `gated_delta_rule` as its kernels take it, and its arithmetic on single values.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/features.h"
#include "core/ranked_view.h"
#include "infini/ops/gated_delta_rule.h"
#include "primitives/elementwise/activation.h"
#include "primitives/recurrent/batch.h"

namespace infini::ops {
namespace recurrent {

inline constexpr int kMaxHeadDim = 256;

// `[token, head]` or `[head]`, in fp16, bf16 or fp32. A GPU thread waits for a load only in
// `Widen`.
class GateValues {
 public:
  GateValues() = default;
  explicit GateValues(const Tensor& tensor)
      : data_(tensor.data()),
        token_stride_(tensor.ndim() == 2 ? tensor.stride(0) : 0),
        head_stride_(tensor.stride(-1)),
        dtype_(tensor.dtype()) {}

  INFINI_OPS_HOST_DEVICE uint32_t Fetch(int64_t token, int64_t head) const {
    const int64_t offset = token * token_stride_ + head * head_stride_;
    if (dtype_ == DataType::kFloat32) return static_cast<const uint32_t*>(data_)[offset];
    return static_cast<const uint16_t*>(data_)[offset];
  }

  INFINI_OPS_HOST_DEVICE const void* AddressOf(int64_t token, int64_t head) const {
    const int64_t bytes = dtype_ == DataType::kFloat32 ? 4 : 2;
    return static_cast<const char*>(data_) + (token * token_stride_ + head * head_stride_) * bytes;
  }

  INFINI_OPS_HOST_DEVICE float Widen(uint32_t bits) const {
    if (dtype_ == DataType::kFloat16) return ToFloat(Half{static_cast<uint16_t>(bits)});
    return BitCast<float>(dtype_ == DataType::kFloat32 ? bits : bits << 16);
  }

 private:
  const void* data_ = nullptr;
  int64_t token_stride_ = 0, head_stride_ = 0;
  DataType dtype_ = DataType::kFloat32;
};

// What one token does to one head's state.
struct TokenGates {
  float log_decay;
  float beta;
};

class Gates {
 public:
  struct Bits {
    uint32_t g, beta, a_log, dt_bias;
  };

  explicit Gates(const GatedDeltaRule::Args& args)
      : g_(args.g),
        beta_(args.beta),
        a_log_(args.A_log ? GateValues(*args.A_log) : GateValues()),
        dt_bias_(args.dt_bias ? GateValues(*args.dt_bias) : GateValues()),
        are_raw_(args.A_log.has_value()) {}

  INFINI_OPS_HOST_DEVICE Bits Fetch(int64_t token, int64_t head) const {
    return {g_.Fetch(token, head), beta_.Fetch(token, head), are_raw_ ? a_log_.Fetch(0, head) : 0,
            are_raw_ ? dt_bias_.Fetch(0, head) : 0};
  }

  // Calls `visit` with each address that `Fetch` reads.
  template <typename Visit>
  INFINI_OPS_HOST_DEVICE void ForEachAddress(int64_t token, int64_t head, Visit visit) const {
    visit(g_.AddressOf(token, head));
    visit(beta_.AddressOf(token, head));
    if (!are_raw_) return;
    visit(a_log_.AddressOf(0, head));
    visit(dt_bias_.AddressOf(0, head));
  }

  INFINI_OPS_HOST_DEVICE TokenGates Decode(const Bits& bits) const {
    const float g = g_.Widen(bits.g), beta = beta_.Widen(bits.beta);
    if (!are_raw_) return {g, beta};
    const float x = g + dt_bias_.Widen(bits.dt_bias);
    const float softplus = fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x)));
    return {-expf(a_log_.Widen(bits.a_log)) * softplus, element::ExactSigmoid::Of(beta)};
  }

 private:
  GateValues g_, beta_, a_log_, dt_bias_;
  bool are_raw_;
};

template <typename T>
struct DeltaRule {
  explicit DeltaRule(const GatedDeltaRule::Args& args)
      : batch(args, args.state, args.num_accepted_tokens ? Dim(*args.state_indices, 1) : 0),
        gates(args),
        q(args.q),
        k(args.k),
        v(args.v),
        out(args.out),
        key_heads(Dim(args.k, 1)),
        heads(Dim(args.v, 1)),
        group(heads / std::max<int64_t>(key_heads, 1)),
        key_dim(static_cast<int>(Dim(args.k, 2))),
        value_dim(static_cast<int>(Dim(args.v, 2))),
        scale(static_cast<float>(args.scale.value_or(1 / std::sqrt(std::max(key_dim, 1))))),
        normalizes(args.use_qk_l2norm) {}

  // The factor on a query or key whose squares add up to `squares`.
  INFINI_OPS_HOST_DEVICE float NormFactor(float squares) const {
    constexpr float kEpsilon = 1e-6F;
#ifdef INFINI_OPS_PTX
    return normalizes ? rsqrtf(squares + kEpsilon) : 1;
#else
    return normalizes ? 1 / sqrtf(squares + kEpsilon) : 1;
#endif
  }

  Batch batch;
  Gates gates;
  RankedView<const T, 3> q, k, v;
  RankedView<T, 3> out;
  int64_t key_heads, heads;
  int64_t group;  // Value heads for each key head.
  int key_dim, value_dim;
  float scale;
  bool normalizes;
};

// Calls `body` with a zero of the C++ type of the activations, and one of that of the state.
template <typename Body>
void DispatchTypes(const GatedDeltaRule::Args& args, const Body& body) {
  DispatchFloat(args.out.dtype(), [&](auto zero) {
    if (args.state.dtype() == DataType::kFloat32) return body(zero, 0.0F);
    body(zero, zero);
  });
}

enum class Feature : int8_t { kSpeculation };

}  // namespace recurrent

inline Features FeaturesOf(const GatedDeltaRule::Args& args) {
  return Features(args.out.dtype())
      .AddIf(args.num_accepted_tokens.has_value(), recurrent::Feature::kSpeculation);
}

}  // namespace infini::ops
