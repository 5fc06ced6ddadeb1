#pragma once

// Exact answers on shared memory: slices of one buffer may interleave without overlapping.
// Layouts too tangled to decide in 65536 steps count as overlapping.

#include <cstdint>
#include <optional>

#include "infini/ops/tensor.h"

namespace infini::ops {

// The addresses from a tensor's lowest byte to just past its highest; empty for an empty tensor.
struct Extent {
  bool Intersects(const Extent& other) const { return begin < other.end && other.begin < end; }

  std::int64_t begin;
  std::int64_t end;
};

// Nothing if the tensor has 2^60 elements or bytes, or more. The functions below need an extent.
std::optional<Extent> ExtentOf(const Tensor& tensor);

// From one element to the next along `dim`, without the sign; 0 if there is no next.
std::int64_t StepInBytes(const Tensor& tensor, std::size_t dim);

// The extent as offsets from `origin`, modulo `period` bytes: those of tensors that overlap still
// intersect. Nothing if it fills the period or crosses its end. `origin` is not above the tensor.
std::optional<Extent> FoldedExtentOf(const Tensor& tensor, std::int64_t origin,
                                     std::int64_t period);

// Whether a byte belongs to both.
bool Overlap(const Tensor& a, const Tensor& b);

// Whether two of its elements share an address.
bool OverlapsItself(const Tensor& tensor);

// Whether each element of one lies exactly on the same element of the other.
bool SameView(const Tensor& a, const Tensor& b);

}  // namespace infini::ops
