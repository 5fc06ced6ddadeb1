// The matrix is dense along its lines: its columns where windows lie side by side in the tensor,
// and else its rows. Every line is made of the same runs, each of which is evenly spaced in the
// tensor. A thread copies whole lines.

#include "cpu/product/convolution/unfold.h"

#include <algorithm>

#include "core/strided.h"
#include "cpu/base/parallel.h"
#include "infini/ops/value.h"

namespace infini::ops::cpu {
namespace {

bool HasDenseColumns(const Windows& windows) {
  return !windows.is_channels_last && windows.x.count > windows.x.taps;
}

struct LineRun {
  WindowPoint start;
  int64_t length;
};

class Lines {
 public:
  Lines(const Windows& windows, RowRange rows)
      : windows_(windows),
        rows_(rows),
        are_columns_(HasDenseColumns(windows)),
        along_(are_columns_ ? rows : RowRange{0, windows.Columns()}),
        spacing_(SpacingOf(windows)),
        runs_(along_.count / spacing_.longest_run + 2) {
    const int64_t end = along_.first + along_.count;
    for (int64_t at = along_.first; at < end; at += runs_[run_count_++].length) {
      runs_[run_count_] = {are_columns_ ? windows.CornerOfRow(at) : windows.TapOfColumn(at),
                           std::min(spacing_.longest_run - at % spacing_.longest_run, end - at)};
    }
  }

  // Calls `copy(elements, stride, inside, line, length)` for each run. Only the part `inside` is no
  // padding, and `elements` is where that begins in the tensor.
  template <typename T, typename Copy>
  void ForEachRun(const MatrixView& matrix, const Copy& copy) const {
    const int64_t lines = are_columns_ ? windows_.Columns() : rows_.count;
    const int64_t line_stride = are_columns_ ? matrix.column_stride : matrix.row_stride;
    ParallelFor(windows_.groups * lines, GrainFor(along_.count), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t group = index / lines, line = index % lines;
        const WindowPoint base =
            are_columns_ ? windows_.TapOfColumn(line) : windows_.CornerOfRow(rows_.first + line);
        T* const image = static_cast<T*>(windows_.data) + group * windows_.group_stride;
        T* place = matrix.At<T>(group, 0, 0) + line * line_stride;
        for (const LineRun& run : Span<LineRun>(runs_.data(), run_count_)) {
          const WindowPoint start = base + run.start;
          const RowRange inside = Inside(start, run.length);
          const int64_t offset = start.offset + inside.first * spacing_.stride;
          copy(image + (inside.count > 0 ? offset : 0), spacing_.stride, inside, place, run.length);
          place += run.length;
        }
      }
    });
  }

 private:
  // From one element of a run to the next.
  struct Spacing {
    int64_t longest_run;
    int64_t along_x;
    int64_t stride;
  };

  static Spacing SpacingOf(const Windows& windows) {
    const WindowAxis& x = windows.x;
    if (HasDenseColumns(windows)) return {x.count, x.step, x.step * x.stride};
    if (windows.is_channels_last || windows.Taps() == 1) {
      return {windows.channels, 0, windows.channel_stride};
    }
    return {x.taps, x.dilation, x.dilation * x.stride};
  }

  RowRange Inside(const WindowPoint& start, int64_t length) const {
    const WindowAxis& x = windows_.x;
    const int64_t step = spacing_.along_x;
    if (!windows_.z.Contains(start.z) || !windows_.y.Contains(start.y)) return {0, 0};
    const bool has_first = x.Contains(start.x);
    const bool has_last = x.Contains(start.x + (length - 1) * step);
    if (has_first && has_last) return {0, length};
    if (step == 0 || start.x >= x.size) return {0, 0};
    const int64_t first = has_first ? 0 : std::min(CeilDiv(-start.x, step), length);
    const int64_t end = has_last ? length : std::min(CeilDiv(x.size - start.x, step), length);
    return {first, end - first};
  }

  const Windows& windows_;
  const RowRange rows_;
  const bool are_columns_;
  const RowRange along_;  // The rows or the columns that a line passes through.
  const Spacing spacing_;
  const Scratch<LineRun> runs_;
  int64_t run_count_ = 0;
};

template <typename T>
void CopyStrided(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t count) {
  constexpr int64_t kLeastForMemcpy = 8;
  if (from_stride == 1 && to_stride == 1 && count >= kLeastForMemcpy) {
    std::copy_n(from, count, to);
    return;
  }
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

}  // namespace

MatrixView LayoutFor(const Windows& windows, int64_t rows) {
  // Lines that are a large power of two apart would all fall into a few cache sets.
  const auto padded = [](int64_t length) { return length % 256 == 0 ? length + 32 : length; };
  const int64_t columns = windows.Columns();
  if (HasDenseColumns(windows)) return {nullptr, columns * padded(rows), 1, padded(rows)};
  return {nullptr, rows * padded(columns), padded(columns), 1};
}

void Unfold(DataType dtype, const Windows& windows, RowRange rows, const MatrixView& matrix) {
  DispatchFloat(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto copy = [](const T* elements, int64_t stride, RowRange inside, T* line,
                         int64_t length) {
      std::fill_n(line, inside.first, T{});
      CopyStrided(elements, stride, line + inside.first, 1, inside.count);
      std::fill(line + inside.first + inside.count, line + length, T{});
    };
    Lines(windows, rows).ForEachRun<T>(matrix, copy);
  });
}

void Fold(DataType dtype, const Windows& windows, RowRange rows, const MatrixView& matrix) {
  DispatchFloat(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto copy = [](T* elements, int64_t stride, RowRange /*inside*/, const T* line,
                         int64_t length) { CopyStrided(line, 1, elements, stride, length); };
    Lines(windows, rows).ForEachRun<T>(matrix, copy);
  });
}

}  // namespace infini::ops::cpu
