#pragma once

#include <nanobind/nanobind.h>

#include <forward_list>
#include <optional>
#include <string>
#include <vector>

#include "core/arguments.h"
#include "core/dispatch.h"
#include "python/intake.h"

namespace infini::ops::python {

// One Python call's arguments as `Value`s, with whatever those point to. A call with no list
// takes no heap memory.
class CallFrame {
 public:
  // The arguments are in the form of `METH_FASTCALL | METH_KEYWORDS`.
  CallFrame(const detail::OperatorEntry& entry, PyObject* const* objects, std::size_t positional,
            PyObject* keyword_names);

  ResolvedCall Resolve() const;

  // The stream, and the `workspace` argument once it is checked against the call.
  Handle HandleFor(const ResolvedCall& call) const;

  // Whether each tensor's framework would wait for work on `stream` before it reused the memory.
  bool OwnersKnowOf(Device device, void* stream) const;

  // The objects that own the tensors' memory.
  std::vector<nanobind::object> Owners() const;

  std::size_t total_elements() const { return total_elements_; }

 private:
  struct Imported {
    Tensor tensor;
    StreamSource stream;
  };

  // A tensor that could not be read. Its error waits until its parameter's name is known.
  struct Unreadable {
    std::size_t position;
    Error error;
  };

  Value Convert(nanobind::handle object);
  Value ConvertList(nanobind::handle list);
  Value ConvertOther(nanobind::handle object);
  Value Unusable(nanobind::handle object);
  template <typename View>
  Value Import(View view);
  std::vector<Imported>& BlockWithRoom();
  nanobind::handle Keep(nanobind::object object);
  void TakeOption(std::string_view name, nanobind::handle object);
  void TakeWorkspace(nanobind::handle object);
  // The `stream` argument, or else the current stream of the framework that owns the tensors.
  void* StreamOn(Device device) const;

  const detail::OperatorEntry& entry_;
  Span<PyObject*> objects_;

  // Unions leave the unused places uninitialized.
  union {
    Value values_[kMaxParameters];
  };
  union {
    std::string_view keywords_[kMaxParameters];
  };
  union {
    Imported tensors_[kMaxParameters];
  };
  std::size_t value_count_ = 0;
  std::size_t keyword_count_ = 0;
  std::size_t tensor_count_ = 0;
  std::size_t total_elements_ = 0;
  std::size_t last_list_size_ = 0;

  // In blocks that never move. With an allocation for each tensor, glibc would give a long list's
  // pages back after every call, and fault them in again for the next.
  std::forward_list<std::vector<Imported>> more_tensors_;
  std::forward_list<std::vector<Scalar>> scalar_lists_;
  std::forward_list<std::vector<Value>> tensor_lists_;
  std::vector<nanobind::object> kept_;
  std::optional<Unreadable> unreadable_;

  std::optional<std::size_t> slot_;
  void* stream_ = nullptr;
  const Tensor* workspace_ = nullptr;
};

}  // namespace infini::ops::python
