#pragma once

// A tensor seen as the matrix of its windows, which is what im2col would make of it.

#include <cstdint>
#include <optional>

#include "primitives/product/convolution/convolve.h"
#include "primitives/product/matrix_view.h"

namespace infini::ops {

// One spatial dimension. Tap `t` of window `i` is element `origin + i * step + t * dilation`, and
// is padding unless that is in `[0, size)`.
struct WindowAxis {
  int64_t size = 1;
  int64_t stride = 0;  // In memory.
  int64_t count = 1;   // Of windows.
  int64_t origin = 0;
  int64_t step = 1;
  int64_t taps = 1;
  int64_t dilation = 1;  // Negative only in a weight.

  INFINI_OPS_HOST_DEVICE bool Contains(int64_t element) const {
    return static_cast<uint64_t>(element) < static_cast<uint64_t>(size);
  }

  // The elements from the first tap of a window to the last one of the `windows`-th.
  INFINI_OPS_HOST_DEVICE int64_t Extent(int64_t windows) const {
    return (windows - 1) * step + (taps - 1) * dilation + 1;
  }
};

// The corner of a window, or the way from there to one of its taps. Their sum is an element.
struct WindowPoint {
  int64_t offset;  // In memory.
  int64_t z, y, x;

  INFINI_OPS_HOST_DEVICE WindowPoint operator+(const WindowPoint& other) const {
    return {offset + other.offset, z + other.z, y + other.y, x + other.x};
  }
};

// For each group, a matrix with a row for each window of each image. Its columns run over the
// channels and within each over the taps, or the other way round if `is_channels_last`.
//
// A weight has an image for each filter, all of which is one window. An output has a window for
// each position, with one tap.
struct Windows {
  void* data = nullptr;
  int64_t groups = 1;
  int64_t images = 1;
  int64_t channels = 1;  // Of one group.
  int64_t group_stride = 0;
  int64_t image_stride = 0;
  int64_t channel_stride = 0;
  WindowAxis z, y, x;
  bool is_channels_last = false;

  INFINI_OPS_HOST_DEVICE int64_t RowsPerImage() const { return z.count * y.count * x.count; }
  INFINI_OPS_HOST_DEVICE int64_t Rows() const { return images * RowsPerImage(); }
  INFINI_OPS_HOST_DEVICE int64_t Taps() const { return z.taps * y.taps * x.taps; }
  INFINI_OPS_HOST_DEVICE int64_t Columns() const { return channels * Taps(); }

  INFINI_OPS_HOST_DEVICE WindowPoint Corner(int64_t image, int64_t at_z, int64_t at_y,
                                            int64_t at_x) const {
    return Point(image * image_stride, z.origin + at_z * z.step, y.origin + at_y * y.step,
                 x.origin + at_x * x.step);
  }

  INFINI_OPS_HOST_DEVICE WindowPoint Tap(int64_t channel, int64_t at_z, int64_t at_y,
                                         int64_t at_x) const {
    return Point(channel * channel_stride, at_z * z.dilation, at_y * y.dilation, at_x * x.dilation);
  }

  INFINI_OPS_HOST_DEVICE bool Contains(const WindowPoint& element) const {
    return z.Contains(element.z) && y.Contains(element.y) && x.Contains(element.x);
  }

  WindowPoint CornerOfRow(int64_t row) const;
  WindowPoint TapOfColumn(int64_t column) const;

  // The matrices in place, if no tap is padding and strides can describe them.
  std::optional<MatrixView> AsMatrix(DataType dtype) const;

 private:
  INFINI_OPS_HOST_DEVICE WindowPoint Point(int64_t base, int64_t at_z, int64_t at_y,
                                           int64_t at_x) const {
    return {base + at_z * z.stride + at_y * y.stride + at_x * x.stride, at_z, at_y, at_x};
  }
};

// Rows `[first, first + count)` of every group.
struct RowRange {
  int64_t first;
  int64_t count;
};

}  // namespace infini::ops
