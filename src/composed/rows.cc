#include <cfloat>
#include <cmath>
#include <cstdint>
#include <vector>

#include "composed/layout.h"
#include "composed/vendor.h"
#include "core/check.h"
#include "infini/ops/embedding.h"
#include "primitives/elementwise/operators.h"
#include "primitives/norm/normalize_rows.h"
#include "primitives/softmax/row_softmax.h"

namespace infini::ops::composed {
namespace {

Tensor AsMatrix(const Tensor& contiguous) {
  const Tensor::Size width = contiguous.size(-1);
  return Reshaped(contiguous, {contiguous.numel() / width, width});
}

bool ComposedNorm(const Context& context, const NormalizeRows::Args& args) {
  if (!AreAddressable({&args.input, args.residual, args.weight, &args.out, args.sum})) return false;
  Call call(context);
  const Tensor::Shape& shape = args.input.shape();
  Tensor rows = Dense(call, args.input);
  if (args.residual != nullptr) {
    const Tensor sum = call.Empty(shape, rows.dtype());
    vendor::Add(call, Flat(rows), Flat(Dense(call, *args.residual)), 1, Flat(sum));
    rows = sum;
  }
  const Tensor weight = args.weight != nullptr
                            ? *args.weight
                            : Constant(call, Scalar::Int(1), rows.dtype(), {shape.back()});
  const DataType dtype = weight.dtype() == rows.dtype() ? rows.dtype() : DataType::kFloat32;
  const Tensor result = call.Empty(shape, dtype);
  vendor::RmsNorm(call, AsMatrix(Dense(call, rows, dtype)), Dense(call, weight, dtype), args.eps,
                  AsMatrix(result));
  if (args.sum != nullptr) Assign(call, rows, *args.sum);
  Assign(call, result, args.out);
  return true;
}

bool ComposedSoftmax(const Context& context, const RowSoftmax::Args& args) {
  if (std::abs(args.scale) > FLT_MAX) return false;
  const auto view = [&](const void* data, int which, std::int64_t column_stride) {
    Tensor::Shape shape;
    Tensor::Strides strides;
    for (int dim = args.rows.rank; dim-- > 0;) {
      shape.push_back(static_cast<Tensor::Size>(args.rows.dimensions[dim].size));
      strides.push_back(args.rows.dimensions[dim].strides[which]);
    }
    shape.push_back(static_cast<Tensor::Size>(args.width));
    strides.push_back(column_stride);
    return Tensor(const_cast<void*>(data), shape, args.dtype, context.device, strides);
  };
  const Tensor input = view(args.input, 0, args.input_stride);
  const Tensor out = view(args.out, 1, args.out_stride);
  if (!AreAddressable({&input, &out})) return false;
  Call call(context);
  const std::int64_t squares = args.rows.count / args.queries;
  const Tensor scaled =
      Reshaped(Scaled(call, input, args.scale), {squares, args.queries, args.width});
  const Tensor result = call.Empty(scaled.shape(), DataType::kFloat32);
  if (args.queries == 1) {
    vendor::Softmax(call, AsMatrix(scaled), AsMatrix(result));
  } else {
    // A causal row at a time, so that what is hidden is never read.
    Assign(call, Constant(call, Scalar::Int(0), DataType::kFloat32, {}), result);
    for (std::int64_t query = 0; query < args.queries; ++query) {
      const auto visible = [&](const Tensor& tensor) {
        return Narrow(Select(tensor, 1, query), 1, 0, args.VisibleColumns(query));
      };
      const Tensor rows = call.Empty(visible(result).shape(), DataType::kFloat32);
      vendor::Softmax(call, Dense(call, visible(scaled)), rows);
      Assign(call, rows, visible(result));
    }
  }
  Assign(call, Reshaped(result, out.shape()), out);
  return true;
}

// The library would read out of bounds for a bad id, so the ids are checked on the host.
bool ComposedEmbedding(const Context& context, const Embedding::Args& args) {
  if (!AreAddressable({&args.weight, &args.indices, &args.out})) return false;
  Call call(context);
  const std::vector<char> given = Downloaded(call, args.indices);
  std::vector<std::int32_t> ids(args.indices.numel());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::int64_t id =
        LoadIndex(given.data(), args.indices.dtype(), static_cast<std::int64_t>(i));
    RequireIndex("indices", id, Dim(args.weight, 0));
    ids[i] = static_cast<std::int32_t>(id);
  }
  const Tensor result = call.Empty(args.out.shape(), args.out.dtype());
  vendor::GatherRows(call, Dense(call, args.weight),
                     Uploaded(call, ids.data(), {ids.size()}, DataType::kInt32), AsMatrix(result));
  Assign(call, result, args.out);
  return true;
}

INFINI_OPS_COMPOSED_KERNEL(NormalizeRows, ComposedNorm,
                           Features(kFloats, NormalizeRows::Feature::kResidual));
INFINI_OPS_COMPOSED_KERNEL(RowSoftmax, ComposedSoftmax, Features(kFloats, kScaleAndCausal));
INFINI_OPS_COMPOSED_KERNEL(Embedding, ComposedEmbedding, Features(kFloats, kIndexTypes));

}  // namespace
}  // namespace infini::ops::composed
