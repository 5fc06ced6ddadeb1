#pragma once

// The checks that the attention operators share, and their way to the `Attention` primitive.

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "core/context.h"
#include "infini/ops/tensor.h"
#include "infini/ops/value.h"
#include "primitives/attention/attention.h"

namespace infini::ops::attention {

// Which dimensions of a tensor are its entries, tokens and heads. The last is always `dim`.
struct Layout {
  static constexpr int kNone = -1;  // Has size 1.

  std::size_t rank() const { return static_cast<std::size_t>(Max(Max(entry, token), head)) + 2; }

  int entry;
  int token;
  int head;
};

inline constexpr Layout kRagged{Layout::kNone, 0, 1};
inline constexpr Layout kTokensThenHeads{0, 1, 2};
inline constexpr Layout kHeadsThenTokens{0, 2, 1};
inline constexpr Layout kOneToken{0, Layout::kNone, 1};

Operand OperandOf(const Tensor& tensor, Layout layout);

// Refuses a count of tokens or heads above `kMaxLength`.
int RequireCount(Named argument, int64_t count);

// Checks these four against one another. The result is a dense batch in which every key counts.
Attention::Args Describe(Named q, Named k, Named v, Named out, Layout q_layout, Layout kv_layout,
                         std::optional<double> scale);

// Each of these checks one option and adds it to `args`. `SetRaggedQueries` decides the batch, and
// so comes first.
void SetRaggedQueries(Attention::Args& args, Named offsets, int64_t max_queries);
void SetPages(Attention::Args& args, Named block_table);
void SetWindow(Attention::Args& args, bool causal, int64_t left, int64_t right);
void SetWindow(Attention::Args& args, bool causal, Span<Scalar> window_size);
void SetSoftcap(Attention::Args& args, double softcap);
void SetAlibi(Attention::Args& args, const std::optional<Tensor>& alibi_slopes);
void SetSinks(Attention::Args& args, const std::optional<Tensor>& sinks);
void SetFp8Scales(Attention::Args& args, const std::optional<Tensor>& q_scale,
                  const std::optional<Tensor>& k_scale, const std::optional<Tensor>& v_scale);
// `[B, H, Lq]` for a `q` of `[B, Lq, H, D]`, and `[H, T]` for one of `[T, H, D]`.
void SetLse(Attention::Args& args, const std::optional<Tensor>& softmax_lse, const Tensor& q);

// `softmax_lse` must be given exactly when the parameter `flag_name` is set.
void RequireLseFlag(const std::optional<Tensor>& softmax_lse, const char* flag_name, bool flag);

// Checks a vector of `size` indices.
Indices IndicesOf(Named indices, int64_t size);

// On the CPU, throws on the first index that is out of range. On a GPU the kernels report it.
void RequireValidIndices(const Context& context, const Attention::Args& args);

// Runs the primitive, if there is anything to write.
void RunAttention(const Context& context, const Attention::Args& args);

}  // namespace infini::ops::attention
