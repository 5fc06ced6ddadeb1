// A convolution as products, a chunk of windows at a time. Each of the three matrices is used in
// place if tensor cores can take it so, and else passes through scratch memory, where its rows are
// padded to whole vectors. With all three there, the product is a `linear`.

#include <algorithm>
#include <cstdint>
#include <optional>

#include "gpu/base/launch.h"
#include "gpu/base/scratch.h"
#include "gpu/base/vector.cuh"
#include "gpu/product/convolution/unfold.h"
#include "gpu/product/layout.h"
#include "primitives/product/convolution/phase.h"

namespace infini::ops::gpu {
namespace {

constexpr int64_t kChunkBytes = int64_t{64} << 20;

int64_t BytesOf(DataType dtype) { return static_cast<int64_t>(kDataTypeToSize.at(dtype)); }

int64_t PaddedToVectors(int64_t count, DataType dtype) {
  return RoundUp(count, kVectorBytes / BytesOf(dtype));
}

// The matrices in place, if their rows or their columns are whole aligned vectors that lie apart.
std::optional<MatrixView> InPlace(const Windows& windows, DataType dtype) {
  const std::optional<MatrixView> view = windows.AsMatrix(dtype);
  const int64_t columns = windows.Columns(), bytes = BytesOf(dtype);
  if (!view || columns != PaddedToVectors(columns, dtype) || view->group_stride < 0 ||
      view->group_stride * bytes % kVectorBytes != 0) {
    return std::nullopt;
  }
  const auto has_lines = [&](const MatrixView& lines, int64_t length) {
    return HasWholeVectors(lines, length, bytes) && lines.row_stride >= length;
  };
  const MatrixView transposed{view->data, 0, view->column_stride, view->row_stride};
  return has_lines(*view, columns) || has_lines(transposed, windows.Rows()) ? view : std::nullopt;
}

// Where the images are matrices but their batch is none, as in a 1 x 1 convolution whose channels
// come first, they become groups that share the weight.
Phase WithImagesInPlace(const Phase& phase) {
  if (phase.Groups() > 1 || phase.out.RowsPerImage() <= kFewRows ||
      InPlace(phase.input, phase.dtype) || !InPlace(phase.weight, phase.dtype)) {
    return phase;
  }
  Phase grouped = phase;
  for (Windows* windows : {&grouped.input, &grouped.out}) {
    windows->groups = windows->images;
    windows->group_stride = windows->image_stride;
    windows->images = 1;
  }
  return InPlace(grouped.input, phase.dtype) ? grouped : phase;
}

// Where the product finds `rows` rows of some windows.
class Operand {
 public:
  Operand(const Context& context, const Phase& phase, const Windows& windows,
          const std::optional<MatrixView>& in_place, int64_t rows)
      : in_place_(in_place),
        width_(PaddedToVectors(windows.Columns(), phase.dtype)),
        rows_(rows),
        scratch_(context, in_place ? 0 : windows.groups * rows * width_ * BytesOf(phase.dtype)) {}

  bool IsCopy() const { return !in_place_; }
  MatrixView From(const Phase& phase, int64_t first) const {
    if (in_place_) return phase.From(*in_place_, first);
    return {scratch_.data(), rows_ * width_, width_, 1};
  }

 private:
  const std::optional<MatrixView> in_place_;
  const int64_t width_, rows_;
  const Scratch scratch_;
};

// `copied` bytes of each group's row are in scratch memory.
int64_t ChooseChunk(const Context& context, const Phase& phase, int64_t copied) {
  const int64_t row_bytes = phase.Groups() * copied;
  // The product may want the sums of its rows in fp32, and a workspace of its own.
  const std::size_t needed = row_bytes + phase.Groups() * phase.Filters() * sizeof(float);
  const auto fitting = static_cast<int64_t>(AvailableScratch(context) / 2 / needed);
  return phase.RowsPerChunk(row_bytes == 0 ? fitting : std::min(fitting, kChunkBytes / row_bytes));
}

// A rehearsal only takes the scratch memory.
enum class Pass : std::int8_t { kRehearsal, kReal };

void RunPhase(const Context& context, const Phase& phase, Pass pass) {
  const DataType dtype = phase.dtype;
  const std::optional<MatrixView> input_view = InPlace(phase.input, dtype);
  // Libraries add a bias only along rows.
  std::optional<MatrixView> out_view = InPlace(phase.out, dtype);
  if (out_view && out_view->column_stride != 1 && phase.bias.data != nullptr) out_view.reset();
  const int64_t depth = PaddedToVectors(phase.Depth(), dtype);
  const int64_t copied =
      (input_view ? 0 : depth * BytesOf(dtype)) + (out_view ? 0 : phase.Filters() * BytesOf(dtype));

  const Operand weight(context, phase, phase.weight, InPlace(phase.weight, dtype), phase.Filters());
  const int64_t size = ChooseChunk(context, phase, copied);
  const Operand input(context, phase, phase.input, input_view, size);
  const Operand out(context, phase, phase.out, out_view, size);
  const MatrixView filters = weight.From(phase, 0);
  const auto product_of = [&](int64_t first) {
    return phase.ProductOf(input.From(phase, first), filters, out.From(phase, first), size, depth);
  };
  if (pass == Pass::kRehearsal) return Rehearse<Product>(context, product_of(0));

  if (weight.IsCopy()) Unfold(context, dtype, phase.weight, {0, phase.Filters()}, filters);
  phase.ForEachChunk(size, [&](RowRange rows) {
    if (input.IsCopy()) Unfold(context, dtype, phase.input, rows, input.From(phase, 0));
    Run<Product>(context, product_of(rows.first));
    if (out.IsCopy()) Fold(context, dtype, phase.out, rows, out.From(phase, 0));
  });
}

bool UnfoldThenProduct(const Context& context, const Convolve::Args& args) {
  const auto run = [&](Pass pass) {
    ForEachPhase(args,
                 [&](const Phase& phase) { RunPhase(context, WithImagesInPlace(phase), pass); });
  };
  // A workspace that is too short for any phase must be refused before the first one writes.
  if (context.handle.workspace() != nullptr && CountPhases(args) > 1) run(Pass::kRehearsal);
  run(Pass::kReal);
  return true;
}

INFINI_OPS_GPU_KERNEL(Convolve, UnfoldThenProduct, Level::kPortable, kFloats);

}  // namespace
}  // namespace infini::ops::gpu
