#pragma once

#include "infini/ops/make_output.h"
#include "infini/ops/operator.h"

namespace infini::ops {

/// `out = softmax(scale * query @ key.T + attn_mask) @ value`, as
/// `torch.nn.functional.scaled_dot_product_attention`.
///
/// `query` is `[..., H, L, D]`, `key` `[..., G, S, D]`, `value` `[..., G, S, Dv]` and `out`
/// `[..., H, L, Dv]`, all fp16, bf16 or fp32, at rank 2 and up. The leading dimensions broadcast.
/// `D` and `Dv` are at most 576, and `scale` defaults to `1 / sqrt(D)`. With `enable_gqa`, query
/// head `h` uses KV head `h / (H / G)`.
///
/// `attn_mask` broadcasts to `[..., H, L, S]`. It is bool (true is visible) or a float that is
/// added. With `is_causal`, query `i` sees the keys `j <= i`. A query that sees no key gives zeros.
///
/// `dropout_p > 0` needs the PyTorch backend and follows torch's generator. In C++, a call without
/// `out` returns it.
struct ScaledDotProductAttention : Operator<ScaledDotProductAttention> {
  static constexpr std::string_view kSchemas[] = {
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
      "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, float? scale=None, "
      "bool enable_gqa=False, Tensor(a!) out) -> ()",
  };

  struct Args {
    Tensor query, key, value;
    std::optional<Tensor> attn_mask;
    double dropout_p;
    bool is_causal;
    std::optional<double> scale;
    bool enable_gqa;
    Tensor out;
  };

  static void Check(const Args& args);
  static void Lower(const Context& context, const Args& args);

  /// The shape of `out` for these inputs, provided that they fit one another.
  static Tensor::Shape OutputShape(const Tensor& query, const Tensor& key, const Tensor& value);

  /// The output of a call without `out`.
  template <typename T, typename Keys, typename Values>
  static detail::Owner<T> MakeOutput(T& query, Keys& key, Values& value) {
    return detail::EmptyLike<T>(query, OutputShape(query, key, value));
  }

  /// The output of a call with every option but without `out`.
  template <typename T, typename Keys, typename Values, typename Mask, typename Scale>
  static detail::Owner<T> MakeOutput(T& query, Keys& key, Values& value, const Mask& /*attn_mask*/,
                                     double /*dropout_p*/, bool /*is_causal*/,
                                     const Scale& /*scale*/, bool /*enable_gqa*/) {
    return MakeOutput(query, key, value);
  }
};

}  // namespace infini::ops
