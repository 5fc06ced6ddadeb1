#pragma once

// A row's mean and variance, for the host and for GPUs.
//
// One round of sums, of the elements and of their squares, serves unless the mean exceeds the
// spread. The two would then cancel, so the row is summed again, as deviations from that mean.

#include <cmath>

#include "core/float_formats.h"

namespace infini::ops {

// Of a row's deviations from a pivot, or of a part of them.
struct RowSums {
  INFINI_OPS_HOST_DEVICE RowSums& operator+=(const RowSums& other) {
    values += other.values;
    squares += other.squares;
    return *this;
  }

  float values = 0, squares = 0;
};

// Each product is spelled out, so that no compiler fuses them differently in two kernels.
struct Moments {
  INFINI_OPS_HOST_DEVICE Moments(float around, const RowSums& sums, float inverse_width)
      : pivot(around),
        offset(fmaf(sums.values, inverse_width, 0)),
        variance(fmaf(fmaf(-offset, sums.values, sums.squares), inverse_width, 0)) {
    if (variance < 0) variance = 0;
  }

  // If not, `offset` is the pivot for a second round. Its squares may also fit where these did not.
  INFINI_OPS_HOST_DEVICE bool AreAccurate() const {
    return offset * offset <= variance && variance < INFINITY;
  }

  // The mean is `pivot + offset`, which one float could not hold closely enough.
  float pivot, offset;
  float variance;
};

}  // namespace infini::ops
