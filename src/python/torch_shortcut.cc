#include "python/torch_shortcut.h"

#include <exception>
#include <utility>

#include "core/arguments.h"
#include "python/function.h"
#include "python/torch_overload.h"
#include "python/torch_state.h"
#include "python/torch_tensor.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

struct Shortcut {
  const TorchState& torch;
  nb::str name;
  std::vector<TorchOverload> overloads;
  nb::object dispatcher;
  nb::set kernels;
  nb::set rivals;
  nb::object package = nb::module_::import_("infini.ops");
  std::size_t kernels_seen = 0;
  bool has_rival = false;
};

bool HasRival(Shortcut& shortcut) {
  if (shortcut.kernels.size() != shortcut.kernels_seen) {
    shortcut.kernels_seen = shortcut.kernels.size();
    shortcut.has_rival = shortcut.rivals.attr("isdisjoint")(shortcut.kernels).is(Py_False);
  }
  return shortcut.has_rival;
}

// The overload that PyTorch would choose, or null if that is not sure.
const TorchOverload* Choose(const Shortcut& shortcut, TorchArgument* arguments, std::size_t count,
                            nb::handle keywords) {
  for (const TorchOverload& overload : shortcut.overloads) {
    const TorchOverload::Fit fit = overload.Bind(arguments, count, keywords);
    if (fit == TorchOverload::Fit::kYes) return &overload;
    if (fit == TorchOverload::Fit::kUnsure) break;
  }
  return nullptr;
}

void IncrementVersions(Span<TorchArgument> arguments, PyObject* const* objects) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is_mutable && arguments[i].kind == TorchArgument::Kind::kTensor) {
      TorchTensor(objects[i]).IncrementVersion();
    }
  }
}

// Whether the error promises that nothing was written.
bool IsRefusal(const nb::python_error& error) {
  const nb::object errors = nb::module_::import_("infini.ops.errors");
  return error.matches(errors.attr("UnsupportedError")) ||
         (error.matches(errors.attr("ArgumentError")) &&
          !error.matches(errors.attr("BadIndexError")));
}

// False, with nothing done, for a call that needs the dispatcher.
bool TryDirectly(Shortcut& shortcut, PyObject* const* objects, std::size_t positional,
                 nb::handle keywords) {
  const TorchState& torch = shortcut.torch;
  const std::size_t count = positional + (keywords.is_valid() ? nb::len(keywords) : 0);
  if (count > kMaxParameters || torch.IsWatched() || HasRival(shortcut)) return false;

  TorchArgument arguments[kMaxParameters];
  bool requires_grad = false;
  for (std::size_t i = 0; i < count; ++i) {
    arguments[i] = TorchArgument::Of(torch, objects[i]);
    if (arguments[i].kind == TorchArgument::Kind::kOther) return false;
    requires_grad |= arguments[i].requires_grad;
  }
  const bool reaches_autograd = torch.ReachesAutograd();
  if (reaches_autograd && requires_grad && torch.IsGradEnabled()) return false;
  const TorchOverload* const overload = Choose(shortcut, arguments, count, keywords);
  if (overload == nullptr) return false;

  // By name, since an overload may leave out parameters from the middle of our schema.
  nb::object names = nb::borrow(overload->Names(positional));
  if (keywords.is_valid()) names = names + keywords;
  const nb::object function = nb::getattr(shortcut.package, shortcut.name);
  if (nb::steal(PyObject_Vectorcall(function.ptr(), objects, 0, names.ptr())).is_valid()) {
    if (reaches_autograd) IncrementVersions({arguments, count}, objects);
    return true;
  }
  nb::python_error error;
  // A direct call refuses tensors whose memory does not hold their values, such as functional
  // or lazily negated ones. The dispatcher serves those, and repeats any other refusal.
  if (IsRefusal(error)) return false;
  if (reaches_autograd) IncrementVersions({arguments, count}, objects);
  throw std::move(error);
}

PyObject* Call(PyObject* self, PyObject* const* objects, Py_ssize_t positional,
               PyObject* keywords) {
  auto& shortcut = *static_cast<Shortcut*>(PyCapsule_GetPointer(self, nullptr));
  try {
    if (TryDirectly(shortcut, objects, positional, keywords)) Py_RETURN_NONE;
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception& error) {
    RaiseInPython({Error::Kind::kBackend, error.what()});
    return nullptr;
  }
  return PyObject_Vectorcall(shortcut.dispatcher.ptr(), objects, positional, keywords);
}

}  // namespace

nb::object MakeTorchShortcut(const std::string& name, const std::vector<std::string>& overloads,
                             const nb::object& dispatcher, const nb::set& kernels,
                             const nb::set& rivals) {
  const TorchState* const torch = TorchState::Find();
  if (torch == nullptr) return dispatcher;
  auto* shortcut = new Shortcut{*torch,
                                nb::steal<nb::str>(PyUnicode_InternFromString(name.c_str())),
                                {overloads.begin(), overloads.end()},
                                dispatcher,
                                kernels,
                                rivals};
  return MakeBuiltIn(shortcut->name.c_str(), nullptr, Call, shortcut);
}

}  // namespace infini::ops::python
