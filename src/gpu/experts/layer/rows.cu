#include "gpu/experts/layer/rows.h"

#include "gpu/base/launch.h"
#include "primitives/elementwise/quantize_rows.h"

namespace infini::ops::gpu {
namespace {

Tensor TensorOf(const Context& context, const MatrixView& view, std::int64_t rows,
                std::int64_t columns, DataType dtype) {
  return {view.data,
          {static_cast<Tensor::Size>(rows), static_cast<Tensor::Size>(columns)},
          dtype,
          context.device,
          {view.row_stride, view.column_stride}};
}

bool IsQuantized(const experts::Projection& product) {
  return product.TakesFloat8Rows() && product.k > 0;
}

}  // namespace

ProductInput::ProductInput(const Context& context, experts::Projection& product,
                           const MatrixView& input, std::int64_t rows)
    : bytes_(context, IsQuantized(product) ? rows * product.k : 0),
      scales_(context, IsQuantized(product) ? rows * product.ScalesPerRow() * sizeof(float) : 0) {
  static_cast<MatrixView&>(product.a) = input;
  if (!IsQuantized(product)) return;
  product.SetRows(bytes_.data(), scales_.data<float>());
  const std::int64_t row_scales = product.ScalesPerRow();
  const Tensor values = TensorOf(context, input, rows, product.k, product.dtype);
  const Quantization quantization{
      product.RowQuantizer(),
      TensorOf(context, {scales_.data(), 0, row_scales, 1}, rows, row_scales, DataType::kFloat32)};
  Run<QuantizeRows>(context, {values, values, nullptr, quantization,
                              TensorOf(context, product.a, rows, product.k, product.a.dtype)});
}

}  // namespace infini::ops::gpu
