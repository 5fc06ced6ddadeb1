// A convolution as products, a chunk of windows at a time. Each of the three matrices is used in
// place if strides can describe it, and else passes through scratch memory.

#include <algorithm>
#include <cstdint>
#include <optional>

#include "cpu/base/kernel.h"
#include "cpu/base/scratch.h"
#include "cpu/product/convolution/unfold.h"
#include "primitives/product/convolution/phase.h"

namespace infini::ops::cpu::baseline {
namespace {

// A chunk should still be in the last-level cache when it is read.
constexpr int64_t kChunkBytes = int64_t{4} << 20;

// From here on, an image is worth a product of its own. Unlike a batch, it can be used in place
// where its channels come first.
constexpr int64_t kLeastRowsOfImage = 128;

// Where the product finds `rows` rows of some windows.
class Operand {
 public:
  Operand(const Phase& phase, const Windows& windows, int64_t rows)
      : in_place_(windows.AsMatrix(phase.dtype)),
        copy_(LayoutFor(windows, rows)),
        scratch_(
            in_place_ ? 0 : windows.groups * copy_.group_stride * kDataTypeToSize.at(phase.dtype)) {
    copy_.data = scratch_.data();
  }

  bool IsCopy() const { return !in_place_; }
  MatrixView From(const Phase& phase, int64_t first) const {
    return in_place_ ? phase.From(*in_place_, first) : copy_;
  }

 private:
  const std::optional<MatrixView> in_place_;
  MatrixView copy_;
  const Scratch<char> scratch_;
};

void MultiplyInChunks(const Context& context, const Phase& phase, const MatrixView& filters) {
  int64_t row_bytes = 0;
  for (const Windows* windows : {&phase.input, &phase.out}) {
    if (windows->AsMatrix(phase.dtype)) continue;
    row_bytes += phase.Groups() * windows->Columns() * kDataTypeToSize.at(phase.dtype);
  }
  const int64_t size = row_bytes == 0 ? phase.Rows() : phase.RowsPerChunk(kChunkBytes / row_bytes);
  const Operand input(phase, phase.input, size), out(phase, phase.out, size);
  phase.ForEachChunk(size, [&](RowRange rows) {
    const MatrixView windows = input.From(phase, rows.first), results = out.From(phase, rows.first);
    if (input.IsCopy()) Unfold(phase.dtype, phase.input, rows, windows);
    Run<Product>(context, phase.ProductOf(windows, filters, results, size, phase.Depth()));
    if (out.IsCopy()) Fold(phase.dtype, phase.out, rows, results);
  });
}

void RunPhase(const Context& context, const Phase& phase) {
  const Operand weight(phase, phase.weight, phase.Filters());
  const MatrixView filters = weight.From(phase, 0);
  if (weight.IsCopy()) Unfold(phase.dtype, phase.weight, {0, phase.Filters()}, filters);
  if (phase.out.RowsPerImage() < kLeastRowsOfImage || phase.out.AsMatrix(phase.dtype)) {
    return MultiplyInChunks(context, phase, filters);
  }
  Phase of_image = phase;
  of_image.input.images = of_image.out.images = 1;
  for (int64_t image = 0; image < phase.out.images; ++image) {
    of_image.input.data = Advanced(phase.input.data, image * phase.input.image_stride, phase.dtype);
    of_image.out.data = Advanced(phase.out.data, image * phase.out.image_stride, phase.dtype);
    MultiplyInChunks(context, of_image, filters);
  }
}

bool UnfoldThenProduct(const Context& context, const Convolve::Args& args) {
  ForEachPhase(args, [&](const Phase& phase) { RunPhase(context, phase); });
  return true;
}

INFINI_OPS_CPU_KERNEL(Convolve, UnfoldThenProduct, kFloats);

}  // namespace
}  // namespace infini::ops::cpu::baseline
