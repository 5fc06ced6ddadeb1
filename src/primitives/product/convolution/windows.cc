#include "primitives/product/convolution/windows.h"

namespace infini::ops {
namespace {

// Divides `number` in place, and gives the remainder.
int64_t Split(int64_t& number, int64_t divisor) {
  const int64_t remainder = number % divisor;
  number /= divisor;
  return remainder;
}

// Dimensions as one, from the innermost outwards.
struct MergedDimension {
  void Add(int64_t outer_size, int64_t outer_stride) {
    if (outer_size == 1) return;
    if (size == 1) stride = outer_stride;
    is_even = is_even && outer_stride == stride * size;
    size *= outer_size;
  }

  int64_t size = 1;
  int64_t stride = 1;
  bool is_even = true;  // Whether one stride describes them all.
};

}  // namespace

WindowPoint Windows::CornerOfRow(int64_t row) const {
  const int64_t at_x = Split(row, x.count), at_y = Split(row, y.count), at_z = Split(row, z.count);
  return Corner(row, at_z, at_y, at_x);
}

WindowPoint Windows::TapOfColumn(int64_t column) const {
  const int64_t inner_channel = is_channels_last ? Split(column, channels) : 0;
  const int64_t at_x = Split(column, x.taps), at_y = Split(column, y.taps);
  const int64_t at_z = Split(column, z.taps);
  return Tap(is_channels_last ? inner_channel : column, at_z, at_y, at_x);
}

std::optional<MatrixView> Windows::AsMatrix(DataType dtype) const {
  if (Columns() == 0) return MatrixView{nullptr, 0, 0, 1};
  MergedDimension rows, columns;
  if (is_channels_last) columns.Add(channels, channel_stride);
  for (const WindowAxis& axis : {x, y, z}) {
    if (!axis.Contains(axis.origin) || !axis.Contains(axis.origin + axis.Extent(axis.count) - 1)) {
      return std::nullopt;
    }
    if (axis.count > 1) rows.Add(axis.count, axis.step * axis.stride);
    if (axis.taps > 1) columns.Add(axis.taps, axis.dilation * axis.stride);
  }
  if (!is_channels_last) columns.Add(channels, channel_stride);
  rows.Add(images, image_stride);
  if (!rows.is_even || !columns.is_even) return std::nullopt;
  return MatrixView{Advanced(data, Corner(0, 0, 0, 0).offset, dtype), group_stride,
                    rows.size == 1 ? columns.size : rows.stride, columns.stride};
}

}  // namespace infini::ops
