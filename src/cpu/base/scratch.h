// Temporary memory for CPU kernels.

#pragma once

#include <cstddef>
#include <cstdint>

namespace infini::ops::cpu {
namespace scratch_detail {

void* Acquire(size_t size_bytes);
void Release(void* data);

}  // namespace scratch_detail

// `count` uninitialized elements on a 64-byte boundary. Must be a local variable; other threads
// may use the memory while it lives. Each thread keeps an arena of 16 MiB, of which only the pages
// once used are resident, and what does not fit there comes from the heap.
template <typename T>
class Scratch {
 public:
  [[gnu::always_inline]] explicit Scratch(int64_t count)
      : data_(static_cast<T*>(scratch_detail::Acquire(static_cast<size_t>(count) * sizeof(T)))) {}
  [[gnu::always_inline]] ~Scratch() { scratch_detail::Release(data_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[gnu::always_inline]] T* data() const { return data_; }
  [[gnu::always_inline]] T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* data_;
};

}  // namespace infini::ops::cpu
