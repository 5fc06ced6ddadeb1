// Unlike our own kernels, these round the product to the dtype before they scale it or add to it.

#include <cstdint>
#include <optional>

#include "composed/layout.h"
#include "composed/vendor.h"
#include "core/views.h"
#include "primitives/product/product.h"

namespace infini::ops::composed {
namespace {

struct Matrices {
  Matrices(const Context& context, const Product::Args& args)
      : a(View(context, args, args.a, args.m, args.k)),
        b(View(context, args, args.b, args.k, args.n)),
        addend(View(context, args, args.epilogue.addend, args.m, args.n)),
        out(View(context, args, args.out, args.m, args.OutColumns())) {}

  static Tensor View(const Context& context, const Product::Args& args, const MatrixView& matrix,
                     std::int64_t rows, std::int64_t columns) {
    return {matrix.data,
            {args.groups.count, rows, columns},
            args.dtype,
            context.device,
            {matrix.group_stride, matrix.row_stride, matrix.column_stride}};
  }

  bool IsAddressable() const { return AreAddressable({&a, &b, &addend, &out}); }

  Tensor a, b, addend, out;
};

// The whole result, in `preferred` if that needs no further step, else in scratch.
Tensor ResultOf(Call& call, const Product::Args& args, const Matrices& matrices,
                const std::optional<Tensor>& preferred) {
  const Tensor::Shape& shape = matrices.addend.shape();
  const bool is_plain = args.epilogue.alpha == 1 && args.epilogue.beta == 0;
  const bool is_direct = is_plain && preferred && preferred->IsContiguous();
  const Tensor product = is_direct ? Reshaped(*preferred, shape) : call.Empty(shape, args.dtype);
  if (args.k == 0) {
    Assign(call, Constant(call, Scalar::Int(0), args.dtype, {}), product);
  } else {
    // A weight is stored transposed, and is too large to copy on every call.
    const Tensor stored = Transpose(matrices.b, 1, 2);
    const Tensor b =
        stored.IsContiguous() ? Transpose(Dense(call, stored), 1, 2) : Dense(call, matrices.b);
    vendor::MultiplyMatrices(call, Dense(call, matrices.a), b, product);
  }
  if (is_plain) return product;
  const Tensor scaled = Scaled(call, product, args.epilogue.alpha);
  if (args.epilogue.beta == 0) return scaled;
  const Tensor addend = Dense(call, matrices.addend, DataType::kFloat32);
  const Tensor sum = call.Empty(shape, DataType::kFloat32);
  vendor::Add(call, Flat(scaled), Flat(addend), args.epilogue.beta, Flat(sum));
  return sum;
}

bool ComposedProduct(const Context& context, const Product::Args& args) {
  const Matrices matrices(context, args);
  if (!matrices.IsAddressable()) return false;
  Call call(context);
  if (!args.epilogue.is_gated) {
    Assign(call, ResultOf(call, args, matrices, matrices.out), matrices.out);
    return true;
  }
  const std::int64_t half = args.OutColumns();
  const Tensor both = Dense(call, ResultOf(call, args, matrices, {}), args.dtype);
  ApplyGate(call, args.epilogue.gate, Narrow(both, 2, 0, half), Narrow(both, 2, half, half),
            matrices.out);
  return true;
}

INFINI_OPS_COMPOSED_KERNEL(Product, ComposedProduct,
                           Features(kFloats, Product::Feature::kBatch, Activation::kSilu));

}  // namespace
}  // namespace infini::ops::composed
