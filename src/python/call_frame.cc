#include "python/call_frame.h"

#include <algorithm>
#include <new>
#include <utility>

#include "core/check.h"
#include "core/torch_plugin.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

nb::object IntakeFunction(const char* name) {
  static const nb::handle kModule = nb::module_::import_("infini.ops._intake").release();
  return kModule.attr(name);
}

std::string_view TextOf(nb::handle string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

std::optional<Scalar> IntegerOf(nb::handle integer) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (overflow == 0) return Scalar::Int(value);
  const std::uint64_t large = PyLong_AsUnsignedLongLong(integer.ptr());
  if (PyErr_Occurred() == nullptr) return Scalar::UInt(large);
  PyErr_Clear();
  return std::nullopt;
}

// Some of vLLM's operators have a `workspace` of their own.
bool HasParameter(const detail::OperatorEntry& entry, std::string_view name) {
  const auto has = [&](const Schema& schema) { return schema.Find(name) >= 0; };
  if (!entry.schemas.empty()) return std::any_of(entry.schemas.begin(), entry.schemas.end(), has);
  LoadTorchPlugin();  // If that fails, so does the call.
  bool found = false;
  for (const PluginSignature& signature : entry.plugin_signatures) found |= has(signature.schema);
  return found;
}

}  // namespace

CallFrame::CallFrame(const detail::OperatorEntry& entry, PyObject* const* objects,
                     std::size_t positional, PyObject* keyword_names)
    : entry_(entry) {
  const std::size_t named = keyword_names == nullptr ? 0 : PyTuple_Size(keyword_names);
  objects_ = {objects, positional + named};
  nb::handle workspace;
  for (std::size_t i = 0; i < positional + named; ++i) {
    if (value_count_ == kMaxParameters) {
      Fail(Error::Kind::kArgumentType, "too many arguments: got ", positional + named);
    }
    if (i >= positional) {
      const std::string_view name = TextOf(PyTuple_GetItem(keyword_names, i - positional));
      if (name == "stream" || name == "implementation_index") {
        TakeOption(name, objects[i]);
        continue;
      }
      if (name == "workspace" && !HasParameter(entry, name)) {
        workspace = objects[i];
        continue;
      }
      new (&keywords_[keyword_count_++]) std::string_view(name);
    }
    new (&values_[value_count_]) Value(Convert(objects[i]));
    ++value_count_;
  }
  // Last, so that it has no say in the choice of a stream.
  if (workspace.is_valid() && !workspace.is_none() && !unreadable_) TakeWorkspace(workspace);
}

void CallFrame::TakeWorkspace(nb::handle object) {
  const std::size_t elements_of_arguments = total_elements_;
  const Value value = Convert(object);
  total_elements_ = elements_of_arguments;
  if (unreadable_) {
    Fail(unreadable_->error.kind(), "workspace cannot be used: ", unreadable_->error.what());
  }
  if (value.kind() != Value::Kind::kTensor) {
    Fail(Error::Kind::kArgumentType, "workspace must be None or a tensor, got ", value);
  }
  workspace_ = &value.tensor();
}

void CallFrame::TakeOption(std::string_view name, nb::handle object) {
  if (object.is_none()) return;
  const bool is_stream = name == "stream";
  if (is_stream && !PyLong_CheckExact(object.ptr())) {
    object = Keep(IntakeFunction("stream_handle")(object));
  }
  const Value value = Convert(object);
  if (value.kind() != Value::Kind::kScalar || value.scalar().kind != Scalar::Kind::kInt) {
    Fail(Error::Kind::kArgumentType, name, " must be None or an integer, got ", value);
  }
  Require(value.scalar().integer >= 0, name, " must not be negative, got ", value);
  if (is_stream) {
    stream_ = PyLong_AsVoidPtr(object.ptr());
  } else {
    slot_ = value.scalar().integer;
  }
}

nb::handle CallFrame::Keep(nb::object object) { return kept_.emplace_back(std::move(object)); }

std::vector<CallFrame::Imported>& CallFrame::BlockWithRoom() {
  if (more_tensors_.empty() || more_tensors_.front().size() == more_tensors_.front().capacity()) {
    more_tensors_.emplace_front().reserve(last_list_size_ + kMaxParameters);
  }
  return more_tensors_.front();
}

template <typename View>
Value CallFrame::Import(View view) {
  try {
    StreamSource stream{};
    const Imported* imported = nullptr;
    if (tensor_count_ < kMaxParameters) {
      imported = new (&tensors_[tensor_count_]) Imported{view(stream), stream};
      ++tensor_count_;
    } else {
      imported = &BlockWithRoom().emplace_back(Imported{view(stream), stream});
    }
    total_elements_ += imported->tensor.numel();
    return Value(imported->tensor);
  } catch (const Error& error) {
    if (!unreadable_) unreadable_ = {value_count_, error};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const nb::str message(error.value());
    const std::string_view text = TextOf(message);
    const std::string first_line(text.substr(0, text.find('\n')));
    if (!unreadable_) unreadable_ = {value_count_, {Error::Kind::kArgument, first_line}};
  }
  static const Tensor kPlaceholder(nullptr, {0});
  return Value(kPlaceholder);
}

Value CallFrame::Convert(nb::handle object) {
  PyObject* const raw = object.ptr();
  if (object.is_none()) return {};
  if (PyBool_Check(raw)) return Value(Scalar::Bool(raw == Py_True));
  if (PyFloat_CheckExact(raw)) return Value(Scalar::Float(PyFloat_AsDouble(raw)));
  if (PyUnicode_Check(raw)) return Value(TextOf(object));
  if (PyList_Check(raw) || PyTuple_Check(raw)) return ConvertList(object);
  if (PyLong_Check(raw)) {
    const std::optional<Scalar> integer = IntegerOf(object);
    return integer ? Value(*integer) : Value(std::string_view("an integer beyond 64 bits"));
  }
  const Route route = RouteOf(object);
  if (route.exchange_api != nullptr) {
    return Import([&](StreamSource& stream) { return ViewByExchange(object, route, stream); });
  }
  if (route.is_numpy) return Import([&](StreamSource&) { return ViewOfNumPy(object, false); });
  return ConvertOther(object);
}

Value CallFrame::ConvertOther(nb::handle object) {
  if (PyComplex_Check(object.ptr())) {
    return Value(Scalar::Complex(PyComplex_RealAsDouble(object.ptr()),
                                 PyComplex_ImagAsDouble(object.ptr())));
  }
  const nb::object plain = IntakeFunction("as_number_or_dtype")(object);
  if (nb::isinstance<nb::str>(plain)) return Value(kStringToDataType.at(TextOf(plain)));
  if (!plain.is_none()) return Convert(plain);
  if (!nb::cast<bool>(IntakeFunction("is_tensor")(object))) return Unusable(object);
  return Import([&](StreamSource& stream) {
    return ViewOfExport(Keep(IntakeFunction("export")(object)), stream);
  });
}

Value CallFrame::ConvertList(nb::handle list) {
  // A copy, since another thread may change a list while we run without the GIL.
  const nb::handle elements = Keep(nb::tuple(list));
  last_list_size_ = nb::len(elements);
  std::vector<Scalar>& scalars = scalar_lists_.emplace_front();
  std::vector<Value>& tensors = tensor_lists_.emplace_front();
  for (const nb::handle element : elements) {
    if (PyList_Check(element.ptr()) || PyTuple_Check(element.ptr())) return Unusable(list);
    const Value value = Convert(element);
    if (value.kind() == Value::Kind::kScalar) {
      scalars.push_back(value.scalar());
    } else if (value.kind() == Value::Kind::kTensor || value.is_none()) {
      tensors.push_back(value);
    } else {
      return Unusable(list);
    }
  }
  if (!scalars.empty() && !tensors.empty()) return Unusable(list);
  return tensors.empty() ? Value(Span<Scalar>(scalars)) : Value(Span<Value>(tensors));
}

// Describes the object in a string, which then shows in the error of the parameter it was for.
Value CallFrame::Unusable(nb::handle object) {
  return Value(TextOf(Keep(IntakeFunction("describe")(object))));
}

ResolvedCall CallFrame::Resolve() const {
  const CallSite site{{values_, value_count_}, {keywords_, keyword_count_}};
  if (!unreadable_) return {entry_, site, slot_};
  std::string name = Join({"argument ", unreadable_->position + 1});
  try {
    name = ResolvedCall(entry_, site, slot_).NameOf(values_[unreadable_->position]);
  } catch (const Error&) {
    // The call is wrong in another way too, so the position has to do.
  }
  Fail(unreadable_->error.kind(), name, " cannot be used: ", unreadable_->error.what());
}

Handle CallFrame::HandleFor(const ResolvedCall& call) const {
  Handle handle = workspace_ == nullptr ? Handle() : call.HandleWith(*workspace_);
  handle.set_stream(StreamOn(call.device()));
  return handle;
}

bool CallFrame::OwnersKnowOf(Device device, void* stream) const {
  const DLPackExchangeAPI* asked = nullptr;
  const auto knows = [&](const Imported& each) {
    if (each.tensor.device() != device) return false;
    if (asked != nullptr && each.stream.exchange_api == asked) return true;
    asked = each.stream.exchange_api;
    return each.stream.Is(stream);
  };
  return std::all_of(tensors_, tensors_ + tensor_count_, knows) &&
         std::all_of(more_tensors_.begin(), more_tensors_.end(), [&](const auto& block) {
           return std::all_of(block.begin(), block.end(), knows);
         });
}

std::vector<nb::object> CallFrame::Owners() const {
  std::vector<nb::object> owners = kept_;
  for (PyObject* const object : objects_) owners.push_back(nb::borrow(object));
  return owners;
}

void* CallFrame::StreamOn(Device device) const {
  if (stream_ != nullptr || device.type() == Device::Type::kCpu) return stream_;
  for (std::size_t i = 0; i < tensor_count_; ++i) {
    if (tensors_[i].tensor.device() != device) continue;
    if (void* stream = tensors_[i].stream.Current()) return stream;
    if (tensors_[i].stream.exchange_api != nullptr) break;
  }
  return nullptr;
}

}  // namespace infini::ops::python
