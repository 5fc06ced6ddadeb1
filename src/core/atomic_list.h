#pragma once

#include <atomic>
#include <mutex>
#include <utility>

namespace infini::ops {

// A list that only grows and is read without a lock, so that a plug-in can load while other
// threads dispatch. Its nodes are never freed: calls may still run while the process exits.
template <typename T>
class AtomicList {
  struct Node {
    T value;
    std::atomic<Node*> next;
  };

 public:
  struct Iterator {
    const T& operator*() const { return node->value; }
    void operator++() { node = node->next.load(std::memory_order_acquire); }
    bool operator!=(const Iterator& other) const { return node != other.node; }

    const Node* node;
  };

  Iterator begin() const { return {head_.load(std::memory_order_acquire)}; }
  Iterator end() const { return {nullptr}; }

  // Puts `value` before the first element for which `goes_before` holds.
  template <typename Predicate>
  void Insert(T value, Predicate goes_before) {
    const std::lock_guard<std::mutex> lock(writer_);
    std::atomic<Node*>* link = &head_;
    while (link->load() != nullptr && !goes_before(link->load()->value)) link = &link->load()->next;
    link->store(new Node{std::move(value), link->load()}, std::memory_order_release);
  }

  void Append(T value) {
    Insert(std::move(value), [](const T&) { return false; });
  }

 private:
  std::atomic<Node*> head_{nullptr};
  std::mutex writer_;
};

}  // namespace infini::ops
