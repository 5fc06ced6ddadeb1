#pragma once

// From a call as it was written to the function that serves it.

#include <optional>
#include <string>
#include <vector>

#include "core/arguments.h"
#include "core/atomic_list.h"
#include "core/kernel_table.h"
#include "core/schema.h"

namespace infini::ops {

// An overload that the PyTorch backend adds, and serves by itself in one slot.
struct PluginSignature {
  Schema schema;
  std::size_t slot;
  void (*call)(const void* data, const Context& context, const Arguments& arguments);
  bool (*is_available)(const void* data, Device::Type platform);
  const void* data;
};

class detail::OperatorEntry {
 public:
  explicit OperatorEntry(std::string_view operator_name) : name(operator_name) {}

  const std::string name;

  // Set while the library loads; all empty for an operator that only the plug-in has.
  std::vector<Schema> schemas;
  void (*call)(const Context& context, const Arguments& arguments) = nullptr;
  bool (*is_doubtful)(const Arguments& arguments) = nullptr;
  std::vector<KernelTable::Target> tables;  // The operator has the slots that all of these have.

  AtomicList<PluginSignature> plugin_signatures;
};

// The operators declared in the public headers, by name.
std::vector<detail::OperatorEntry*> NativeOperators();

// Chooses the overload when it is made, and throws if there is none. It borrows `site`'s values.
class ResolvedCall {
 public:
  ResolvedCall(const detail::OperatorEntry& entry, const CallSite& site,
               std::optional<std::size_t> slot);

  Device device() const { return device_; }

  // The parameter that one of the site's values was given for.
  std::string_view NameOf(const Value& value) const;

  // A handle with that workspace, which must suit this call.
  Handle HandleWith(const Tensor& workspace) const;

  void Execute(detail::Mode mode, const Handle& handle) const;

 private:
  bool ChooseNative(const CallSite& site);
  bool ChoosePlugin(const CallSite& site);
  [[noreturn]] void Refuse(const CallSite& site, const std::string& plugin_problem);
  void Call(const Context& context) const;

  const detail::OperatorEntry& entry_;
  std::optional<std::size_t> slot_;
  const PluginSignature* plugin_ = nullptr;
  Arguments arguments_;
  Device device_;
  bool matched_a_schema_ = false;
};

// Runs `body`, and puts the operator's name before the message of an error that it throws.
template <typename Body>
void NameErrors(const std::string& op, Body&& body) {
  try {
    body();
  } catch (const Error& error) {
    throw Error(error.kind(), op + ": " + error.what());
  }
}

}  // namespace infini::ops
