#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/check.h"
#include "core/views.h"
#include "primitives/attention/valid_indices.h"
#include "torch/plain_attention.h"
#include "torch/primitives/primitives.h"
#include "torch/tensors.h"

namespace infini::ops::torch_backend {
namespace {

using attention::Operand;
using attention::Sequence;

// The arguments with their indices on the host, where all are checked before anything is written.
class HostProblem {
 public:
  HostProblem(const Context& context, const Attention::Args& given)
      : args(given), device_(context.device) {
    for (attention::Indices* offsets : {&args.query_offsets, &args.key_offsets}) {
      Fetch(*offsets, args.batch + 1, 1);
    }
    for (attention::Indices* each : {&args.key_lengths, &args.kv_entry_ids, &args.left_pads}) {
      Fetch(*each, args.batch, 1);
    }
    Fetch(args.block_table, args.batch, args.max_pages);
    attention::RequireValidIndices(args);
    for (std::int64_t b = 0; b < args.batch; ++b) sequences.push_back(args.Resolve(b));
  }

  Tensor View(const void* data, const Tensor::Shape& shape, DataType dtype,
              const Tensor::Strides& strides) const {
    return {const_cast<void*>(data), shape, dtype, device_, strides};
  }

  // `[tokens, heads, dim]` of one entry.
  Tensor Rows(const Operand& operand, DataType dtype, std::int64_t entry, std::int64_t first,
              std::int64_t count, std::int64_t heads, std::int64_t dim) const {
    const auto bytes = static_cast<std::int64_t>(kDataTypeToSize.at(dtype));
    return View(static_cast<char*>(operand.data) + operand.Offset(entry, first, 0) * bytes,
                {count, heads, dim}, dtype,
                {operand.token_stride, operand.head_stride, operand.dim_stride});
  }

  Tensor QueryRows(const Operand& operand, DataType dtype, const Sequence& sequence,
                   std::int64_t dim) const {
    return Rows(operand, dtype, sequence.index, sequence.first_query, sequence.num_queries,
                args.num_heads, dim);
  }

  // `[heads, 1]`, or undefined if there are none.
  at::Tensor PerHead(const attention::HeadValues& values, std::int64_t b,
                     std::int64_t heads) const {
    if (values.data == nullptr) return {};
    return Borrow(View(values.data + b * values.sequence_stride, {heads, std::int64_t{1}},
                       DataType::kFloat32, {values.head_stride, std::int64_t{1}}));
  }

  // `[heads]`, or undefined if there are none.
  at::Tensor Sinks() const {
    if (args.sinks.data == nullptr) return {};
    return Borrow(View(args.sinks.data, {std::int64_t{args.num_heads}}, args.sinks.dtype,
                       {args.sinks.head_stride}));
  }

  // Calls `visit(rows of the cache, how many keys came before)` for each page of the keys.
  template <typename Visit>
  void ForEachRun(const Operand& cache, std::int64_t dim, const Sequence& sequence,
                  attention::KeyRange keys, const Visit& visit) const {
    for (std::int64_t key = keys.begin; key < keys.end;) {
      const attention::KeyPlace place = args.Locate(sequence, static_cast<int>(key));
      const std::int64_t count = std::min(keys.end - key, args.kv_tokens - place.token);
      visit(Rows(cache, args.kv_dtype, place.entry, place.token, count, args.num_kv_heads, dim),
            key - keys.begin);
      key += count;
    }
  }

  Attention::Args args;
  std::vector<Sequence> sequences;

 private:
  void Fetch(attention::Indices& indices, std::int64_t rows, std::int64_t columns) {
    if (!indices) return;
    const Tensor view = View(indices.data, {rows, columns}, indices.dtype,
                             {indices.row_stride, indices.column_stride});
    copies_.push_back(Borrow(view).to(c10::kCPU).to(c10::kLong).contiguous());
    indices = {copies_.back().const_data_ptr(), indices.name, columns, 1, DataType::kInt64};
  }

  Device device_;
  std::vector<at::Tensor> copies_;
};

void AttendOne(const HostProblem& problem, const Sequence& sequence, const at::Tensor& q) {
  const Attention::Args& args = problem.args;
  const attention::KeyRange visible = args.VisibleKeys(sequence);
  const auto gather = [&](const Operand& cache, int dim, const attention::HeadValues& scales) {
    at::Tensor rows =
        q.new_empty({visible.end - visible.begin, args.num_kv_heads, dim}, c10::kFloat);
    problem.ForEachRun(cache, dim, sequence, visible, [&](const Tensor& run, std::int64_t before) {
      rows.narrow(0, before, Dim(run, 0)).copy_(Borrow(run));
    });
    const at::Tensor scale = problem.PerHead(scales, 0, args.num_kv_heads);
    return scale.defined() ? rows.mul_(scale) : rows;
  };
  // The visible keys end where the sequence does, so the diagonal stays where it is.
  const auto [out, lse] = PlainAttention(
      q, gather(args.k, args.head_dim, args.k_scale), gather(args.v, args.value_dim, args.v_scale),
      {args.scale, args.softcap, args.window_left, args.window_right,
       problem.PerHead(args.alibi_slopes, sequence.index, args.num_heads), problem.Sinks()});
  Store(out, problem.QueryRows(args.out, args.dtype, sequence, args.value_dim));
  if (args.lse.data == nullptr) return;
  Store(lse.t().unsqueeze(2), problem.QueryRows(args.lse, DataType::kFloat32, sequence, 1));
}

// Turns token `t` of `heads` to position `first + t * step`.
at::Tensor TurnedFrom(const HostProblem& problem, const attention::Rotary& rotary,
                      const at::Tensor& heads, std::int64_t first, std::int64_t step) {
  if (!rotary) return heads;
  const auto rows = [&](const attention::AngleTable& table) {
    const auto bytes = static_cast<std::int64_t>(kDataTypeToSize.at(table.dtype));
    const Tensor view =
        problem.View(static_cast<const char*>(table.data) + first * table.position_stride * bytes,
                     {heads.size(0), std::int64_t{1}, std::int64_t{rotary.num_pairs}}, table.dtype,
                     {step * table.position_stride, std::int64_t{0}, table.pair_stride});
    return Borrow(view).to(c10::kFloat);
  };
  return Turned(heads, rows(rotary.cos), rows(rotary.sin), !rotary.interleaved);
}

void Append(const HostProblem& problem, const Sequence& sequence, const at::Tensor& tokens,
            const Operand& cache, const attention::HeadValues& scales) {
  const Attention::Args& args = problem.args;
  const bool is_fp8 = args.kv_dtype != args.dtype;
  at::Tensor rows = tokens;
  if (is_fp8) {
    const at::Tensor scale = problem.PerHead(scales, 0, args.num_kv_heads);
    rows = Quantized(tokens, scale.defined() ? scale : tokens.new_ones({1}, c10::kFloat),
                     args.kv_dtype)
               .view(ToScalarType(args.kv_dtype));
  }
  const attention::KeyRange fresh{sequence.num_keys - args.appended_keys, sequence.num_keys};
  problem.ForEachRun(cache, rows.size(2), sequence, fresh,
                     [&](const Tensor& run, std::int64_t before) {
                       Store(rows.narrow(0, before, Dim(run, 0)), run);
                     });
}

at::Tensor QueriesOf(const HostProblem& problem, const Sequence& sequence) {
  const Attention::Args& args = problem.args;
  return Borrow(problem.QueryRows(args.q, args.q_dtype, sequence, args.head_dim));
}

}  // namespace

bool TorchAttend(const Context& context, const Attention::Args& args) {
  const HostProblem problem(context, args);
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.num_queries > 0) AttendOne(problem, sequence, QueriesOf(problem, sequence));
  }
  return true;
}

bool TorchFinishPadding(const Context& context, const AttentionPadding::Args& args) {
  const HostProblem problem(context, args.attention);
  const AttentionPadding::Args on_host{problem.args};
  Sequence padding;
  padding.first_query = on_host.FirstToken();
  if (const attention::BadIndex bad = on_host.CheckFirstToken(padding.first_query)) {
    RequireIndex(bad.name, bad.value, bad.limit);
  }
  padding.num_queries = static_cast<int>(problem.args.query_tokens - padding.first_query);
  if (padding.num_queries > 0) AttendOne(problem, padding, QueriesOf(problem, padding));
  return true;
}

bool TorchAppendAndAttend(const Context& context, const CacheAppend::Args& args) {
  const HostProblem problem(context, args.attention);
  const Attention::Args& shape = problem.args;
  const auto first_position = [&](const Sequence& sequence) {
    return sequence.first_key + args.FirstNewKey(sequence);
  };
  for (const Sequence& sequence : problem.sequences) {
    const auto tokens = [&](const Operand& operand, int dim) {
      return Borrow(problem.Rows(operand, shape.dtype, sequence.index, 0, shape.appended_keys,
                                 shape.num_kv_heads, dim));
    };
    const at::Tensor keys = TurnedFrom(problem, args.rotary, tokens(args.new_keys, shape.head_dim),
                                       first_position(sequence), 1);
    Append(problem, sequence, keys, shape.k, shape.k_scale);
    Append(problem, sequence, tokens(args.new_values, shape.value_dim), shape.v, shape.v_scale);
  }
  for (const Sequence& sequence : problem.sequences) {
    if (!shape.HasOutput()) break;
    const at::Tensor q = QueriesOf(problem, sequence);
    const at::Tensor turned = TurnedFrom(problem, args.rotary, q, first_position(sequence),
                                         args.rotary.queries_advance ? 1 : 0);
    AttendOne(problem, sequence, turned.to(q.scalar_type()));
  }
  return true;
}

}  // namespace infini::ops::torch_backend
