#include "python/function.h"

#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "core/dispatch.h"
#include "python/call_frame.h"
#include "python/gil.h"
#include "python/in_flight.h"
#include "python/torch_profiler.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

// Below this many elements a CPU call takes a few microseconds, which is not worth risking the
// wait for another thread to give the GIL back.
constexpr std::size_t kElementsWorthReleasing = std::size_t{1} << 15;

struct Function {
  const detail::OperatorEntry& entry;
  std::string doc;
  std::string deprecation;
  detail::Mode mode;
  nb::object warned_under{};  // The list of warning filters at the last warning.
};

// Once, and again only if the filters are replaced, as `warnings.catch_warnings` does.
void WarnOfDeprecation(Function& function) {
  static const nb::handle kWarnings = nb::module_::import_("warnings").release();
  const nb::object filters = kWarnings.attr("filters");
  if (filters.is(function.warned_under)) return;
  if (PyErr_WarnEx(PyExc_DeprecationWarning, function.deprecation.c_str(), 1) != 0) {
    throw nb::python_error();
  }
  function.warned_under = filters;
}

// Any launch may wait for the GPU, if only for room in its queue.
void RunOnAccelerator(const CallFrame& frame, const ResolvedCall& call, const Handle& handle) {
  const bool owners_know = frame.OwnersKnowOf(call.device(), handle.stream());
  std::unique_ptr<StreamMark> end;
  {
    const GilReleased released;
    call.Execute(detail::Mode::kRun, handle);
    if (!owners_know) end = MarkStream(call.device(), handle.stream());
  }
  if (end) HoldUntil(std::move(end), call.device(), handle.stream(), frame.Owners());
  ReleaseFinished();
}

void Run(const Function& function, const CallFrame& frame) {
  const ResolvedCall call = frame.Resolve();
  const Handle handle = frame.HandleFor(call);
  if (function.mode == detail::Mode::kCheckOnly) return call.Execute(function.mode, handle);
  if (call.device().type() != Device::Type::kCpu) return RunOnAccelerator(frame, call, handle);
  std::optional<GilReleased> released;
  if (frame.total_elements() >= kElementsWorthReleasing) released.emplace();
  call.Execute(function.mode, handle);
}

PyObject* Call(PyObject* self, PyObject* const* objects, Py_ssize_t positional,
               PyObject* keyword_names) {
  auto& function = *static_cast<Function*>(PyCapsule_GetPointer(self, nullptr));
  try {
    if (!function.deprecation.empty()) WarnOfDeprecation(function);
    RecordForTorch(function.entry.name, [&] {
      NameErrors(function.entry.name, [&] {
        Run(function, CallFrame(function.entry, objects, positional, keyword_names));
      });
    });
    Py_RETURN_NONE;
  } catch (const Error& error) {
    RaiseInPython(error);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    RaiseInPython({Error::Kind::kBackend, function.entry.name + ": " + error.what()});
  }
  return nullptr;
}

}  // namespace

nb::object MakeFunction(const std::string& name, const std::string& doc,
                        const std::string& deprecation, bool check_only) {
  auto* function = new Function{detail::FindOperator(name), doc, deprecation,
                                check_only ? detail::Mode::kCheckOnly : detail::Mode::kRun};
  return MakeBuiltIn(function->entry.name.c_str(), function->doc.c_str(), Call, function);
}

nb::object MakeBuiltIn(const char* name, const char* doc, FastCall call, void* data) {
  // Never freed: Python may use a method's definition until it has exited.
  auto* method = new PyMethodDef{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                                 METH_FASTCALL | METH_KEYWORDS, doc};
  const nb::object self = nb::steal(PyCapsule_New(data, nullptr, nullptr));
  PyObject* const callable =
      self.is_valid() ? PyCFunction_NewEx(method, self.ptr(), nb::str("infini.ops").ptr())
                      : nullptr;
  if (callable == nullptr) throw nb::python_error();
  return nb::steal(callable);
}

void RaiseInPython(const Error& error) {
  // In the order of `Error::Kind`.
  static constexpr const char* kClasses[] = {"ArgumentError",    "ArgumentTypeError",
                                             "BadIndexError",    "UnsupportedError",
                                             "OutOfMemoryError", "BackendError"};
  const nb::object errors = nb::steal(PyImport_ImportModule("infini.ops.errors"));
  if (!errors.is_valid()) return;
  const nb::object type =
      nb::steal(PyObject_GetAttrString(errors.ptr(), kClasses[static_cast<int>(error.kind())]));
  if (type.is_valid()) PyErr_Format(type.ptr(), "%s", error.what());
}

}  // namespace infini::ops::python
