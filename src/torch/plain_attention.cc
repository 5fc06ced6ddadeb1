#include "torch/plain_attention.h"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <limits>

namespace infini::ops::torch_backend {

std::pair<at::Tensor, at::Tensor> PlainAttention(const at::Tensor& q, const at::Tensor& k,
                                                 const at::Tensor& v,
                                                 const AttentionOptions& options) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr std::int64_t kQueriesAtOnce = 256;  // Keeps memory linear in the length.
  const std::int64_t num_queries = q.size(0);
  const std::int64_t num_keys = k.size(0);
  const std::int64_t heads = q.size(1);
  const std::int64_t kv_heads = k.size(1);
  const at::Tensor out = q.new_zeros({num_queries, heads, v.size(2)}, c10::kFloat);
  const at::Tensor lse = q.new_full({heads, num_queries}, -kInfinity, c10::kFloat);
  const at::Tensor keys = k.to(c10::kFloat).permute({1, 2, 0});
  const at::Tensor values = v.to(c10::kFloat).transpose(0, 1);

  for (std::int64_t first = 0; first < num_queries && num_keys > 0; first += kQueriesAtOnce) {
    const std::int64_t count = std::min(kQueriesAtOnce, num_queries - first);
    const std::int64_t rows = heads / kv_heads * count;  // The heads of a group, stacked.
    const at::Tensor queries = q.narrow(0, first, count).to(c10::kFloat).transpose(0, 1);
    at::Tensor scores = queries.reshape({kv_heads, rows, q.size(2)}).bmm(keys).mul_(options.scale);
    scores = scores.view({heads, count, num_keys});
    if (options.softcap > 0) scores.div_(options.softcap).tanh_().mul_(options.softcap);

    const std::int64_t diagonal = first + num_keys - num_queries;
    if (options.alibi_slopes.defined()) {
      const at::Tensor places = at::arange(diagonal, diagonal + count, scores.options());
      const at::Tensor distances = at::arange(num_keys, scores.options()).sub(places.unsqueeze(1));
      scores.sub_(distances.abs().mul(options.alibi_slopes.unsqueeze(2)));
    }
    const at::Tensor visible = q.new_ones({count, num_keys}, c10::kBool);
    if (options.window_right >= 0) visible.tril_(diagonal + options.window_right);
    if (options.window_left >= 0) visible.triu_(diagonal - options.window_left);
    const at::Tensor is_blind = visible.any(1).logical_not_();
    scores.masked_fill_(visible.logical_not(), -kInfinity);

    // Dividing last, as the native kernels do, keeps a long sum of equal weights exact.
    const at::Tensor weights =
        scores.sub(scores.amax(2, true)).exp_().masked_fill_(is_blind.unsqueeze(1), 0);
    const at::Tensor sums = weights.view({kv_heads, rows, num_keys}).bmm(values);
    const at::Tensor result =
        sums.view({heads, count, v.size(2)}).div_(weights.sum(2, true).clamp_min_(1));
    out.narrow(0, first, count).copy_(result.transpose(0, 1));
    lse.narrow(1, first, count).copy_(scores.logsumexp(2));
  }
  if (options.sinks.defined()) {
    const at::Tensor sinks = options.sinks.to(c10::kFloat).unsqueeze(1);
    // The keys' share of each row. A row without keys is zeros already.
    const at::Tensor share = lse.sub(sinks).sigmoid_().masked_fill_(lse.isneginf(), 0);
    out.mul_(share.t().unsqueeze(2));
    lse.copy_(lse.logaddexp(sinks));
  }
  return {out, lse.masked_fill_(lse.isneginf(), kInfinity)};
}

}  // namespace infini::ops::torch_backend
