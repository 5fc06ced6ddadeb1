#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace infini::ops {
namespace {

// Decides whether `sum(stride * x) == target` for some integers `0 <= x <= most`.
class BoundedSum {
 public:
  void Add(std::int64_t stride, std::int64_t most) {
    if (stride == 0 || most == 0) return;
    int at = 0;
    while (at < count_ && terms_[at].stride > stride) ++at;
    if (at < count_ && terms_[at].stride == stride) {
      terms_[at].most += most;
      return;
    }
    std::copy_backward(terms_ + at, terms_ + count_, terms_ + count_ + 1);
    terms_[at] = {stride, most, 0};
    ++count_;
  }

  bool MayReach(std::int64_t target) {
    std::int64_t reach = 0;
    for (int i = count_; i-- > 0;) {
      terms_[i].reach_of_rest = reach;
      reach += terms_[i].stride * terms_[i].most;
    }
    return target >= 0 && target <= reach && Search(0, target);
  }

 private:
  struct Term {
    std::int64_t stride;
    std::int64_t most;
    std::int64_t reach_of_rest;
  };

  // With the largest stride first, an ordinary layout leaves one or two values to try per term.
  bool Search(int i, std::int64_t target) {
    if (i == count_) return target == 0;
    const Term& term = terms_[i];
    const std::int64_t excess = std::max<std::int64_t>(target - term.reach_of_rest, 0);
    const std::int64_t lowest = (excess + term.stride - 1) / term.stride;
    const std::int64_t highest = std::min(term.most, target / term.stride);
    if (highest - lowest > 1 && !DivisibilityAllows(i, target)) return false;
    for (std::int64_t x = lowest; x <= highest; ++x) {
      if (--steps_left_ < 0 || Search(i + 1, target - x * term.stride)) return true;
    }
    return false;
  }

  // The large terms only make multiples of their common divisor; the rest must make the remainder.
  bool DivisibilityAllows(int first, std::int64_t target) const {
    std::int64_t divisor = 0;
    for (int i = first; i < count_; ++i) {
      divisor = std::gcd(divisor, terms_[i].stride);
      if (target % divisor > terms_[i].reach_of_rest) return false;
    }
    return true;
  }

  Term terms_[2 * kMaxRank + 1];
  int count_ = 0;
  int steps_left_ = 1 << 16;
};

std::int64_t LastIndex(const Tensor& tensor, std::size_t dim) {
  return static_cast<std::int64_t>(tensor.shape()[dim]) - 1;
}

}  // namespace

std::int64_t StepInBytes(const Tensor& tensor, std::size_t dim) {
  if (tensor.shape()[dim] <= 1) return 0;
  return std::abs(tensor.strides()[dim]) * static_cast<std::int64_t>(tensor.element_size());
}

std::optional<Extent> ExtentOf(const Tensor& tensor) {
  // Small enough that sums of a few extents cannot overflow.
  constexpr std::uint64_t kLimit = std::uint64_t{1} << 60;
  const std::uint64_t element_size = tensor.element_size();
  std::uint64_t count = 1;
  std::uint64_t reach[2] = {0, element_size};  // Below and above the first element.
  bool is_empty = false;
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    const std::uint64_t size = tensor.shape()[dim];
    is_empty = is_empty || size == 0;
    if (size <= 1) continue;
    const auto stride = static_cast<std::uint64_t>(tensor.strides()[dim]);
    const bool ascends = tensor.strides()[dim] >= 0;
    std::uint64_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &count) || count >= kLimit ||
        __builtin_mul_overflow(ascends ? stride : -stride, (size - 1) * element_size, &bytes) ||
        bytes >= kLimit) {
      return std::nullopt;
    }
    reach[ascends ? 1 : 0] += bytes;
    if (reach[0] + reach[1] >= kLimit) return std::nullopt;
  }
  if (is_empty) return Extent{0, 0};
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
  return Extent{static_cast<std::int64_t>(address - reach[0]),
                static_cast<std::int64_t>(address + reach[1])};
}

std::optional<Extent> FoldedExtentOf(const Tensor& tensor, std::int64_t origin,
                                     std::int64_t period) {
  const Extent whole = ExtentOf(tensor).value();
  std::int64_t length = whole.end - whole.begin;
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    const std::int64_t step = StepInBytes(tensor, dim);
    if (step % period == 0) length -= step * LastIndex(tensor, dim);
  }
  const std::int64_t begin = (whole.begin - origin) % period;
  if (length == period || begin + length > period) return std::nullopt;
  return Extent{begin, begin + length};
}

bool Overlap(const Tensor& a, const Tensor& b) {
  const Extent of_a = ExtentOf(a).value();
  const Extent of_b = ExtentOf(b).value();
  if (a.device() != b.device() || !of_a.Intersects(of_b)) return false;
  // Walking up from the first byte of `a` and down from the last of `b`, can the two meet?
  BoundedSum sum;
  for (const Tensor* tensor : {&a, &b}) {
    sum.Add(1, static_cast<std::int64_t>(tensor->element_size()) - 1);
    for (std::size_t dim = 0; dim < tensor->ndim(); ++dim) {
      sum.Add(StepInBytes(*tensor, dim), LastIndex(*tensor, dim));
    }
  }
  return sum.MayReach(of_b.end - 1 - of_a.begin);
}

bool OverlapsItself(const Tensor& tensor) {
  if (tensor.IsContiguous()) return false;
  if (tensor.HasBroadcastDim()) return true;
  // Two positions collide when a step forward along the first dimension in which they differ is
  // undone by steps in either direction along the later ones.
  for (std::size_t first = 0; first < tensor.ndim(); ++first) {
    if (tensor.shape()[first] == 1) continue;
    const std::int64_t step = std::abs(tensor.strides()[first]);
    BoundedSum sum;
    sum.Add(step, LastIndex(tensor, first) - 1);
    std::int64_t target = -step;
    for (std::size_t dim = first + 1; dim < tensor.ndim(); ++dim) {
      if (tensor.shape()[dim] == 1) continue;
      sum.Add(std::abs(tensor.strides()[dim]), 2 * LastIndex(tensor, dim));
      target += std::abs(tensor.strides()[dim]) * LastIndex(tensor, dim);
    }
    if (sum.MayReach(target)) return true;
  }
  return false;
}

bool SameView(const Tensor& a, const Tensor& b) {
  if (a.data() != b.data() || a.shape() != b.shape() || a.element_size() != b.element_size()) {
    return false;
  }
  for (std::size_t dim = 0; dim < a.ndim(); ++dim) {
    if (a.shape()[dim] > 1 && a.strides()[dim] != b.strides()[dim]) return false;
  }
  return true;
}

}  // namespace infini::ops
