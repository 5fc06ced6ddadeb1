#pragma once

#include <cstddef>
#include <optional>

namespace infini::ops {

/// The resources that one call may use.
class Handle {
 public:
  /// The platform's stream. Null is the default stream for native kernels, and PyTorch's current
  /// stream for the PyTorch backend.
  void* stream() const { return stream_; }
  void set_stream(void* stream) { stream_ = stream; }

  /// Device memory for a call's scratch, apart from every argument; its contents do not matter.
  /// Calls that may run at once each need their own. Without it the library allocates scratch in
  /// stream order. With a short one, some operators take a slower way; one that is too small for
  /// any way is an error that names the size needed so far. The CPU kernels and the PyTorch backend
  /// leave it unused.
  void* workspace() const { return workspace_; }
  void set_workspace(void* workspace) { workspace_ = workspace; }

  std::size_t workspace_size_in_bytes() const { return workspace_size_in_bytes_; }
  void set_workspace_size_in_bytes(std::size_t size) { workspace_size_in_bytes_ = size; }

 private:
  void* stream_ = nullptr;
  void* workspace_ = nullptr;
  std::size_t workspace_size_in_bytes_ = 0;
};

/// Chooses among an operator's implementations.
class Config {
 public:
  /// The slot that was set, else 0. With none set, the first slot that accepts the call runs.
  std::size_t implementation_index() const { return implementation_index_.value_or(0); }
  bool has_implementation_index() const { return implementation_index_.has_value(); }
  void set_implementation_index(std::size_t index) { implementation_index_ = index; }

 private:
  std::optional<std::size_t> implementation_index_;
};

}  // namespace infini::ops
