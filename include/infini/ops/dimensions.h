#pragma once

#include <cstddef>
#include <initializer_list>
#include <type_traits>
#include <utility>
#include <vector>

namespace infini::ops {

/// The most dimensions that a tensor may have.
inline constexpr std::size_t kMaxRank = 16;

namespace detail {
[[noreturn]] void FailOnRank(std::size_t rank);
}  // namespace detail

/// One number per dimension, with the interface of a `std::vector` but never on the heap.
template <typename T>
class Dimensions {
 public:
  using value_type = T;
  using size_type = std::size_t;
  using iterator = T*;
  using const_iterator = const T*;

  // Not defaulted, so that `Dimensions{}` does not spend time on clearing the unused places.
  Dimensions() {}  // NOLINT(modernize-use-equals-default)
  explicit Dimensions(std::size_t count, T value = 0) { resize(count, value); }
  Dimensions(std::initializer_list<T> values) : Dimensions(values.begin(), values.end()) {}

  template <typename U, typename = std::enable_if_t<std::is_integral_v<U>>>
  Dimensions(std::initializer_list<U> values) : Dimensions(values.begin(), values.end()) {}

  template <typename Range, typename = std::enable_if_t<std::is_integral_v<
                                std::decay_t<decltype(*std::declval<const Range&>().begin())>>>>
  Dimensions(const Range& values) : Dimensions(values.begin(), values.end()) {}

  template <typename Iterator, typename = std::enable_if_t<!std::is_integral_v<Iterator>>>
  Dimensions(Iterator first, Iterator last) {
    const auto count = static_cast<std::size_t>(last - first);
    if (count > kMaxRank) detail::FailOnRank(count);
    for (std::size_t i = 0; i < count; ++i, ++first) values_[i] = static_cast<T>(*first);
    size_ = count;
  }

  operator std::vector<T>() const { return std::vector<T>(begin(), end()); }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  T* data() { return values_; }
  const T* data() const { return values_; }
  T* begin() { return values_; }
  const T* begin() const { return values_; }
  T* end() { return values_ + size_; }
  const T* end() const { return values_ + size_; }
  const T* cbegin() const { return begin(); }
  const T* cend() const { return end(); }
  T& operator[](std::size_t i) { return values_[i]; }
  const T& operator[](std::size_t i) const { return values_[i]; }
  T& front() { return values_[0]; }
  const T& front() const { return values_[0]; }
  T& back() { return values_[size_ - 1]; }
  const T& back() const { return values_[size_ - 1]; }

  void resize(std::size_t count, T value = 0) {
    if (count > kMaxRank) detail::FailOnRank(count);
    for (std::size_t i = size_; i < count; ++i) values_[i] = value;
    size_ = count;
  }
  void push_back(T value) { resize(size_ + 1, value); }
  void pop_back() { --size_; }
  void clear() { size_ = 0; }

  T* insert(T* place, T value) {
    push_back(value);
    for (T* next = end() - 1; next != place; --next) *next = next[-1];
    *place = value;
    return place;
  }

  T* erase(T* place) {
    for (T* next = place + 1; next != end(); ++next) next[-1] = *next;
    pop_back();
    return place;
  }

  friend bool operator==(const Dimensions& a, const Dimensions& b) {
    if (a.size_ != b.size_) return false;
    for (std::size_t i = 0; i < a.size_; ++i) {
      if (a[i] != b[i]) return false;
    }
    return true;
  }
  friend bool operator!=(const Dimensions& a, const Dimensions& b) { return !(a == b); }

 private:
  std::size_t size_ = 0;
  T values_[kMaxRank];
};

}  // namespace infini::ops
