#include "ops/attention/lowering.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/kernel.h"
#include "core/views.h"
#include "primitives/attention/valid_indices.h"

namespace infini::ops::attention {
namespace {

int64_t SizeOf(const Tensor& tensor, int dim) {
  return dim == Layout::kNone ? 1 : Dim(tensor, dim);
}

// A stride that is never used becomes 0, so that it cannot fail a kernel's alignment test.
int64_t StrideOf(const Tensor& tensor, int dim) {
  return SizeOf(tensor, dim) > 1 ? tensor.stride(dim) : 0;
}

Tensor::Shape WithLast(Tensor::Shape shape, Tensor::Size size) {
  shape.back() = size;
  return shape;
}

bool IsFp8(DataType dtype) {
  return dtype == DataType::kFloat8E4M3 || dtype == DataType::kFloat8E5M2;
}

void CheckDataTypes(Named q, Named k, Named v, Named out) {
  const bool has_fp8_queries = IsFp8(q.tensor.dtype());
  if (!has_fp8_queries) RequireFloat(q.name, q.tensor);
  if (k.tensor.dtype() == DataType::kUInt8) {
    Fail(Error::Kind::kArgumentType, k.name,
         " is uint8, which does not tell its format; view it as float8_e4m3fn or float8_e5m2");
  }
  if (has_fp8_queries || !IsFp8(k.tensor.dtype())) {
    RequireSameDataType(k.name, k.tensor, q.name, q.tensor);
  }
  RequireSameDataType(v.name, v.tensor, k.name, k.tensor);
  if (has_fp8_queries) {
    RequireDataType(out.name, out.tensor, {DataType::kFloat16, DataType::kBFloat16});
  } else {
    RequireSameDataType(out.name, out.tensor, q.name, q.tensor);
  }
}

int RequireHeadDim(Named argument) {
  const int64_t size = Dim(argument.tensor, -1);
  Require(size <= kMaxHeadDim, argument.name, " must have a head size of at most ", kMaxHeadDim,
          ", got ", argument.tensor);
  return static_cast<int>(size);
}

void RequireIndexType(Named indices) {
  RequireDataType(indices.name, indices.tensor,
                  {DataType::kInt32, DataType::kInt64, DataType::kUInt32});
}

HeadValues Fp8ScaleOf(const char* name, const std::optional<Tensor>& scale, int num_kv_heads) {
  if (!scale) return {};
  RequireDataType(name, *scale, {DataType::kFloat32});
  if (scale->numel() == 1) return {DataAs<const float>(*scale), 0, 0};
  Require(scale->ndim() == 1 && Dim(*scale, 0) == num_kv_heads, name,
          " must have one element, or one for each of the ", num_kv_heads, " KV heads, got ",
          *scale);
  return {DataAs<const float>(*scale), 0, scale->stride(0)};
}

}  // namespace

Operand OperandOf(const Tensor& tensor, Layout layout) {
  return {tensor.data(), StrideOf(tensor, layout.entry), StrideOf(tensor, layout.token),
          StrideOf(tensor, layout.head), Dim(tensor, -1) > 1 ? tensor.stride(-1) : 1};
}

int RequireCount(Named argument, int64_t count) {
  Require(count <= kMaxLength, argument.name, " may have at most ", kMaxLength,
          " heads, and as many tokens in a sequence, got ", argument.tensor);
  return static_cast<int>(count);
}

Attention::Args Describe(Named q, Named k, Named v, Named out, Layout q_layout, Layout kv_layout,
                         std::optional<double> scale) {
  CheckDataTypes(q, k, v, out);
  RequireRank(q.name, q.tensor, q_layout.rank());
  RequireRank(k.name, k.tensor, kv_layout.rank());
  RequireRank(v.name, v.tensor, kv_layout.rank());
  const Tensor::Size value_dim = v.tensor.size(-1);
  RequireShape(k.name, k.tensor, WithLast(k.tensor.shape(), q.tensor.size(-1)), q.name, q.tensor);
  RequireShape(v.name, v.tensor, WithLast(k.tensor.shape(), value_dim), k.name, k.tensor);
  RequireShape(out.name, out.tensor, WithLast(q.tensor.shape(), value_dim), q.name, q.tensor);

  Attention::Args args;
  args.dtype = out.tensor.dtype();
  args.q_dtype = q.tensor.dtype();
  args.kv_dtype = k.tensor.dtype();
  args.q = OperandOf(q.tensor, q_layout);
  args.k = OperandOf(k.tensor, kv_layout);
  args.v = OperandOf(v.tensor, kv_layout);
  args.out = OperandOf(out.tensor, q_layout);

  args.batch = SizeOf(q.tensor, q_layout.entry);
  args.num_heads = RequireCount(q, SizeOf(q.tensor, q_layout.head));
  args.num_kv_heads = RequireCount(k, SizeOf(k.tensor, kv_layout.head));
  Require(args.num_kv_heads > 0 ? args.num_heads % args.num_kv_heads == 0 : args.num_heads == 0,
          "the ", args.num_heads, " heads of ", q.name, " must be a multiple of the ",
          args.num_kv_heads, " heads of ", k.name);
  args.head_dim = RequireHeadDim(q);
  args.value_dim = RequireHeadDim(v);

  args.query_tokens = SizeOf(q.tensor, q_layout.token);
  args.max_queries = RequireCount(q, args.query_tokens);
  args.kv_entries = SizeOf(k.tensor, kv_layout.entry);
  args.kv_tokens = SizeOf(k.tensor, kv_layout.token);
  args.max_keys = RequireCount(k, args.kv_tokens);
  args.scale = static_cast<float>(scale.value_or(1.0 / std::sqrt(std::max(args.head_dim, 1))));
  return args;
}

void SetRaggedQueries(Attention::Args& args, Named offsets, int64_t max_queries) {
  RequireRank(offsets.name, offsets.tensor, 1);
  Require(Dim(offsets.tensor, 0) > 0, offsets.name,
          " must hold one more running total than there are sequences, got ", offsets.tensor);
  args.batch = Dim(offsets.tensor, 0) - 1;
  args.query_offsets = IndicesOf(offsets, args.batch + 1);
  // At least 1, so that a kernel runs and reports the sequences that are longer than was promised.
  args.max_queries = static_cast<int>(Min<int64_t>(Max<int64_t>(max_queries, 1), args.max_queries));
}

void SetPages(Attention::Args& args, Named block_table) {
  const Tensor& table = block_table.tensor;
  RequireIndexType(block_table);
  RequireRank(block_table.name, table, 2);
  Require(Dim(table, 0) == args.batch, block_table.name, " must have a row for each of the ",
          args.batch, " sequences, got ", table);
  args.block_table = {table.data(), block_table.name, table.stride(0), table.stride(1),
                      table.dtype()};
  // Pages that hold nothing are as good as none, and kernels divide by the page size.
  args.max_pages = args.kv_tokens > 0 ? Min<int64_t>(Dim(table, 1), kMaxLength) : 0;
  args.kv_tokens = Max<int64_t>(args.kv_tokens, 1);
  args.max_keys = RequireCount(block_table, args.capacity());
}

void SetWindow(Attention::Args& args, bool causal, int64_t left, int64_t right) {
  const auto reach = [](int64_t size) {
    return size < 0 || size > kMaxLength ? kUnbounded : static_cast<int>(size);
  };
  args.window_left = reach(left);
  args.window_right = causal ? 0 : reach(right);
}

void SetWindow(Attention::Args& args, bool causal, Span<Scalar> window_size) {
  Require(window_size.size() == 2, "window_size must be [left, right], got ", window_size);
  SetWindow(args, causal, window_size[0].integer, window_size[1].integer);
}

void SetSoftcap(Attention::Args& args, double softcap) {
  Require(!std::isnan(softcap), "softcap must be a number, got ", softcap);
  // Kernels multiply by the inverse, which must be finite and normal. A cap of 1e30 caps nothing.
  args.softcap = softcap > 0 && softcap < 1e30 ? static_cast<float>(std::max(softcap, 1e-30)) : 0;
  args.inverse_softcap = args.softcap > 0 ? 1 / args.softcap : 0;
}

void SetAlibi(Attention::Args& args, const std::optional<Tensor>& alibi_slopes) {
  if (!alibi_slopes) return;
  const Tensor& slopes = *alibi_slopes;
  RequireDataType("alibi_slopes", slopes, {DataType::kFloat32});
  const bool by_sequence = slopes.ndim() == 2 && Dim(slopes, 0) == args.batch;
  Require((slopes.ndim() == 1 || by_sequence) && Dim(slopes, -1) == args.num_heads,
          "alibi_slopes must have shape [", args.num_heads, "] or [", args.batch, ", ",
          args.num_heads, "], got ", slopes.shape());
  args.alibi_slopes = {DataAs<const float>(slopes), by_sequence ? slopes.stride(0) : 0,
                       slopes.stride(-1)};
}

void SetSinks(Attention::Args& args, const std::optional<Tensor>& sinks) {
  if (!sinks) return;
  RequireAnyFloat("sinks", *sinks);
  RequireShape("sinks", *sinks, {static_cast<Tensor::Size>(args.num_heads)});
  args.sinks = {sinks->data(), sinks->stride(0), sinks->dtype()};
}

void SetFp8Scales(Attention::Args& args, const std::optional<Tensor>& q_scale,
                  const std::optional<Tensor>& k_scale, const std::optional<Tensor>& v_scale) {
  if (q_scale) {
    Require(args.HasFloat8Queries(), "q_scale must be None for queries of ", args.q_dtype, ", got ",
            *q_scale);
  }
  if (!IsFp8(args.kv_dtype)) return;
  args.q_scale = Fp8ScaleOf("q_scale", q_scale, args.num_kv_heads);
  args.k_scale = Fp8ScaleOf("k_scale", k_scale, args.num_kv_heads);
  args.v_scale = Fp8ScaleOf("v_scale", v_scale, args.num_kv_heads);
}

void RequireLseFlag(const std::optional<Tensor>& softmax_lse, const char* flag_name, bool flag) {
  Require(softmax_lse.has_value() == flag, "softmax_lse must be ", flag ? "given" : "None",
          " when ", flag_name, " is ", flag);
}

void SetLse(Attention::Args& args, const std::optional<Tensor>& softmax_lse, const Tensor& q) {
  if (!softmax_lse) return;
  const Tensor& lse = *softmax_lse;
  RequireDataType("softmax_lse", lse, {DataType::kFloat32});
  const bool is_dense = q.ndim() == 4;
  RequireShape("softmax_lse", lse,
               is_dense ? Tensor::Shape{q.size(0), q.size(2), q.size(1)}
                        : Tensor::Shape{q.size(1), q.size(0)});
  Require(args.value_dim > 0 || lse.numel() == 0,
          "softmax_lse needs values with a head size of at least 1, got 0");
  args.lse = {lse.data(), is_dense ? lse.stride(0) : 0, lse.stride(-1), lse.stride(-2), 0};
}

Indices IndicesOf(Named indices, int64_t size) {
  const Tensor& tensor = indices.tensor;
  RequireIndexType(indices);
  RequireShape(indices.name, tensor, {static_cast<Tensor::Size>(size)});
  return {tensor.data(), indices.name, tensor.stride(0), 0, tensor.dtype()};
}

void RequireValidIndices(const Context& context, const Attention::Args& args) {
  if (context.device.type() == Device::Type::kCpu && !context.check_only) RequireValidIndices(args);
}

void RunAttention(const Context& context, const Attention::Args& args) {
  RequireValidIndices(context, args);
  if (args.HasOutput()) Run<Attention>(context, args);
}

}  // namespace infini::ops::attention
