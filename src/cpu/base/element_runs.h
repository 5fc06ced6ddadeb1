#pragma once

// The CPU's element-wise engine: it cuts a call into runs of evenly spaced elements, and deals them
// to threads. A kernel is then one loop over one run.

#include <cstdint>

#include "primitives/elementwise/elementwise.h"

namespace infini::ops::cpu {

struct ElementRun {
  template <typename T>
  [[gnu::always_inline]] T* Start(ElementOperand operand) const {
    return static_cast<T*>(starts[operand]);
  }

  [[gnu::always_inline]] bool IsContiguous() const {
    return strides[kOutElement] == 1 && strides[kInputElement] == 1 && strides[kOtherElement] == 1;
  }

  void* starts[3];
  std::int64_t strides[3];
  std::int64_t size;
  bool streams;  // The run is long, and its output better written past the caches.
};

// How many elements could be copied in the time that a function takes for one.
inline constexpr std::int64_t kCheapElement = 1;
inline constexpr std::int64_t kCostlyElement = 4;

void VisitRuns(const Tensor& out, const Tensor& input, const Tensor& other, std::int64_t cost,
               void (*visit)(const void* body, const ElementRun& run), const void* body);

// Calls `body(run)`, from several threads, on runs that together cover `out` once.
template <typename Body>
void ForEachRun(const Tensor& out, const Tensor& input, const Tensor& other, std::int64_t cost,
                const Body& body) {
  const auto visit = [](const void* erased, const ElementRun& run) {
    (*static_cast<const Body*>(erased))(run);
  };
  VisitRuns(out, input, other, cost, visit, &body);
}

// Copies elements of `element_bytes` bytes each. `source` is exactly `target` or apart from it.
void CopyElements(void* target, std::int64_t target_stride, const void* source,
                  std::int64_t source_stride, std::int64_t size, std::size_t element_bytes);

// `CopyElements` past the caches, where the layout allows. It prefetches as many bytes from `next`.
// A task that calls it ends with `FinishStreaming`.
void StreamElements(void* target, std::int64_t target_stride, const void* source,
                    std::int64_t source_stride, std::int64_t size, std::size_t element_bytes,
                    const void* next);

}  // namespace infini::ops::cpu
