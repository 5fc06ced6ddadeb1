// Large products through the vendor's BLAS, which the runtime header describes as `Blas`.
//
// BLAS is column-major, so it is given the transposed problem: `out' = b' @ a'`.

#include <algorithm>
#include <climits>
#include <mutex>
#include <optional>

#include "gpu/base/per_device.h"
#include "gpu/base/scratch.h"
#include "gpu/product/finish_sums.cuh"
#include "gpu/product/layout.h"

namespace infini::ops::gpu {
namespace {

// A matrix's transpose, as BLAS takes it.
struct Operand {
  const void* data;
  std::remove_const_t<decltype(Blas::kAsStored)> operation;
  int leading;
  long long group_stride;
};

std::optional<Operand> Describe(const MatrixView& view, std::int64_t rows, std::int64_t columns) {
  const bool is_row_major = view.column_stride == 1 && view.row_stride >= columns;
  const bool is_column_major = view.row_stride == 1 && view.column_stride >= rows;
  const std::int64_t leading = is_row_major ? view.row_stride : view.column_stride;
  if ((!is_row_major && !is_column_major) || leading > INT_MAX || view.group_stride < 0) {
    return std::nullopt;
  }
  return Operand{view.data, is_row_major ? Blas::kAsStored : Blas::kTransposed,
                 static_cast<int>(leading), view.group_stride};
}

void CheckBlas(decltype(Blas::kSuccess) status, const char* action) {
  if (status == Blas::kSuccess) return;
  Fail(Error::Kind::kBackend, action, " failed with BLAS status ", static_cast<int>(status));
}

// A handle has one stream at a time, so calls on a device take turns.
struct Library {
  Blas::Handle handle;
  std::mutex* mutex;
};

const Library& LibraryOf(const Context& context) {
  static PerDevice<Library> libraries;
  return libraries.Get(context.device.index(), [] {
    const RelaxedCapture relaxed;
    Blas::Handle handle{};
    CheckBlas(Blas::kCreate(&handle), "starting the BLAS library");
    return Library{handle, new std::mutex};
  });
}

auto BlasType(DataType dtype) {
  if (dtype == DataType::kFloat16) return Blas::kFloat16;
  if (dtype == DataType::kBFloat16) return Blas::kBFloat16;
  if (dtype != DataType::kFloat32) FailOnUnhandled(dtype);
  return Blas::kFloat32;
}

// `out = alpha * a @ b`. False if BLAS lacks these layouts or types.
bool Multiply(const Context& context, const Product::Args& args, float alpha,
              const MatrixView& out_view, DataType out_dtype) {
  const auto a = Describe(args.a, args.m, args.k);
  const auto b = Describe(args.b, args.k, args.n);
  const auto out = Describe(out_view, args.m, args.n);
  if (!a || !b || !out || out->operation != Blas::kAsStored) return false;
  if (context.check_only) return true;  // See `Rehearse`.
  const float beta = 0;
  const auto type = BlasType(args.dtype);
  const Library& library = LibraryOf(context);
  const std::lock_guard<std::mutex> lock(*library.mutex);
  CheckBlas(Blas::kSetStream(library.handle, StreamOf(context)), "choosing the stream");
  const auto status = Blas::GemmStridedBatched(
      library.handle, b->operation, a->operation, static_cast<int>(args.n),
      static_cast<int>(args.m), static_cast<int>(args.k), &alpha, b->data, type, b->leading,
      b->group_stride, a->data, type, a->leading, a->group_stride, &beta, out_view.data,
      BlasType(out_dtype), out->leading, out->group_stride, static_cast<int>(args.groups.count));
  // Not every vendor is known to give fp32 from narrower inputs.
  if (status != Blas::kSuccess && out_dtype != args.dtype) return false;
  CheckBlas(status, "the matrix product");
  return true;
}

bool VendorBlasProduct(const Context& context, const Product::Args& args) {
  if (args.k == 0 || SuitsDotProduct(args) ||
      (args.dtype == DataType::kFloat16 && !Blas::kSumsFloat16InFloat32) ||
      std::max({args.groups.count, args.m, args.n, args.k}) > INT_MAX) {
    return false;
  }
  if (args.epilogue.beta == 0)
    return Multiply(context, args, args.epilogue.alpha, args.out, args.OutDataType());

  // BLAS broadcasts no addend, and with one cuBLAS's 16-bit results are not those of one rounding.
  const Scratch memory(context, args.groups.count * args.m * args.n * sizeof(float));
  const MatrixView sums{memory.data(), args.m * args.n, args.n, 1};
  if (!Multiply(context, args, 1, sums, DataType::kFloat32)) return false;
  DispatchFloat(args.dtype,
                [&](auto zero) { FinishSums<decltype(zero), float, 8>(context, args, {sums}); });
  return true;
}

INFINI_OPS_GPU_KERNEL(Product, VendorBlasProduct, Level::kPortable,
                      Features(kFloats, Product::Feature::kBatch, Product::Feature::kFloat32Output),
                      /*priority=*/3);

}  // namespace
}  // namespace infini::ops::gpu
