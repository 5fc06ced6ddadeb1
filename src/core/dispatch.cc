#include "core/dispatch.h"

#include <new>

#include "core/check.h"
#include "core/define.h"
#include "core/named_registry.h"
#include "core/operands.h"
#include "core/profiler_range.h"
#include "core/torch_plugin.h"
#include "core/trace.h"

namespace infini::ops {
namespace {

using detail::OperatorEntry;

SlotSet NativeSchemaSlots(const OperatorEntry& entry, Device::Type platform) {
  SlotSet slots = entry.tables.empty() ? 0 : ~SlotSet{0};
  for (const auto& [table, used] : entry.tables) slots &= table->Slots(platform, used);
  return slots;
}

bool ServesNativeSchemas(const OperatorEntry& entry, Device::Type platform,
                         std::optional<std::size_t> slot) {
  bool is_native = slot.value_or(kNativeSlot) == kNativeSlot;
  for (const auto& [table, used] : entry.tables) {
    is_native = is_native && table->HasNative(platform, used);
  }
  if (is_native) return true;
  return (NativeSchemaSlots(entry, platform) & (slot ? SlotBit(*slot) : ~SlotSet{0})) != 0;
}

}  // namespace

OperatorEntry& detail::FindOperator(std::string_view name) {
  return NamedRegistry<OperatorEntry>::Instance().FindOrMake(name, name);
}

std::vector<OperatorEntry*> NativeOperators() {
  std::vector<OperatorEntry*> entries = NamedRegistry<OperatorEntry>::Instance().All();
  std::erase_if(entries, [](const OperatorEntry* entry) { return entry->schemas.empty(); });
  return entries;
}

void RegisterOperator(const Definition& definition, std::initializer_list<NamedTarget> targets) {
  OperatorEntry& entry = detail::FindOperator(definition.name);
  entry.call = definition.call;
  entry.is_doubtful = definition.is_doubtful;
  for (const std::string_view text : definition.schemas) {
    Schema& schema = entry.schemas.emplace_back(text);
    for (const std::string_view name : definition.host_parameters) {
      if (const int i = schema.Find(name); i >= 0) schema.parameters[i].may_be_on_host = true;
    }
    for (const auto& [name, condition] : definition.written_only_with) {
      if (const int i = schema.Find(name); i >= 0) {
        schema.parameters[i].written_only_with = schema.Find(condition);
      }
    }
  }
  for (const auto& [name, used] : targets) entry.tables.push_back({&KernelTableOf(name), used});
  if (definition.has_kernels) {
    KernelTable& own = KernelTableOf(definition.name);
    own.SetLowering(definition.lower, entry.tables);
    entry.tables = {{&own, {}}};
  }
}

std::vector<std::size_t> detail::ActiveSlots(OperatorEntry& entry, Device::Type type) {
  if (!HasDevice(type)) return {};
  LoadTorchPlugin();  // Only loading it shows whether its slots are usable.
  SlotSet active = NativeSchemaSlots(entry, type);
  for (const PluginSignature& signature : entry.plugin_signatures) {
    if (signature.is_available(signature.data, type)) active |= SlotBit(signature.slot);
  }
  std::vector<std::size_t> slots;
  for (std::size_t slot = 0; SlotBit(slot) != 0; ++slot) {
    if ((active & SlotBit(slot)) != 0) slots.push_back(slot);
  }
  return slots;
}

ResolvedCall::ResolvedCall(const OperatorEntry& entry, const CallSite& site,
                           std::optional<std::size_t> slot)
    : entry_(entry), slot_(slot) {
  if (ChooseNative(site)) return;
  std::string plugin_problem;
  if (slot != kNativeSlot) {
    // Native schemas come first whether or not the plug-in is loaded, so it changes no meaning.
    plugin_problem = LoadTorchPlugin();
    if (ChooseNative(site) || ChoosePlugin(site)) return;
  }
  Refuse(site, plugin_problem);
}

bool ResolvedCall::ChooseNative(const CallSite& site) {
  const Schema* best = nullptr;
  Match best_match = Match::kNo;
  for (const Schema& schema : entry_.schemas) {
    Match match = arguments_.Bind(schema, entry_.schemas.front(), site);
    if (entry_.is_doubtful != nullptr && match != Match::kNo && entry_.is_doubtful(arguments_)) {
      match = Match::kDoubtful;
    }
    if (match < best_match) {
      best = &schema;
      best_match = match;
    }
    if (match == Match::kExact) break;
  }
  if (best == nullptr) return false;
  if (&arguments_.schema() != best) arguments_.Bind(*best, entry_.schemas.front(), site);
  matched_a_schema_ = true;
  device_ = DeviceOf(arguments_);
  return FindPlatform(device_.type()) != nullptr &&
         ServesNativeSchemas(entry_, device_.type(), slot_);
}

bool ResolvedCall::ChoosePlugin(const CallSite& site) {
  Match best_match = Match::kNo;
  for (const PluginSignature& signature : entry_.plugin_signatures) {
    const Match match = arguments_.Bind(signature.schema, signature.schema, site);
    if (match >= best_match) continue;
    matched_a_schema_ = true;
    device_ = DeviceOf(arguments_);
    if (slot_.value_or(signature.slot) != signature.slot) continue;
    if (!signature.is_available(signature.data, device_.type())) continue;
    plugin_ = &signature;
    best_match = match;
    if (match == Match::kExact) return true;
  }
  if (plugin_ == nullptr) return false;
  arguments_.Bind(plugin_->schema, plugin_->schema, site);
  device_ = DeviceOf(arguments_);
  return true;
}

void ResolvedCall::Refuse(const CallSite& site, const std::string& plugin_problem) {
  std::vector<const Schema*> schemas;
  for (const Schema& schema : entry_.schemas) schemas.push_back(&schema);
  std::size_t plugin_slot = kNativeSlot;
  for (const PluginSignature& signature : entry_.plugin_signatures) {
    plugin_slot = signature.slot;
    const bool is_wanted = slot_ ? *slot_ == signature.slot : entry_.schemas.empty();
    if (is_wanted) schemas.push_back(&signature.schema);
  }
  const bool needs_plugin = slot_.value_or(kNativeSlot) != kNativeSlot && !plugin_problem.empty();
  if (matched_a_schema_ || schemas.empty() || needs_plugin) {
    PlatformOf(device_);
    const std::size_t slot = slot_.value_or(plugin_slot);
    const std::string remedy = plugin_problem.empty() && slot == kLinkedSlot
                                   ? "it needs FlashAttention's or vLLM's operators to be loaded"
                                   : plugin_problem;
    FailUnsupported(slot_, matched_a_schema_ ? std::optional(device_) : std::nullopt, remedy);
  }
  std::string message = "the arguments fit no signature";
  for (const Schema* schema : schemas) {
    std::string why_not;
    arguments_.Bind(*schema, *schema, site, &why_not);
    if (schemas.size() == 1) message = why_not;
    message += Join({"\n  ", schema->text, schemas.size() == 1 ? "" : ":\n    " + why_not});
  }
  Fail(Error::Kind::kArgumentType, message);
}

std::string_view ResolvedCall::NameOf(const Value& value) const {
  std::size_t i = 0;
  while (&arguments_.at(i) != &value) ++i;
  return arguments_.schema().parameters[i].name;
}

Handle ResolvedCall::HandleWith(const Tensor& workspace) const {
  CheckWorkspace(workspace, arguments_, device_);
  // An empty workspace still forbids allocation, so its pointer must not be null. This one needs
  // the most padding, so the size that an error names is enough at any address.
  alignas(256) static char no_memory[2];
  Handle handle;
  handle.set_workspace(workspace.numel() == 0 ? &no_memory[1] : workspace.data());
  handle.set_workspace_size_in_bytes(workspace.numel() * workspace.element_size());
  return handle;
}

void ResolvedCall::Execute(detail::Mode mode, const Handle& handle) const {
  const bool writes = CheckOperands(arguments_, device_);
  const bool check_only = mode == detail::Mode::kCheckOnly || (!writes && plugin_ == nullptr);
  const DeviceGuard guard(device_);
  const ProfilerRange range(entry_.name.c_str());
  const Level level = ActiveLevel(guard.platform(), device_);
  const Context context{entry_.name.c_str(), device_, level, handle, slot_, check_only};
  if (!TracesCalls() || mode == detail::Mode::kCheckOnly) return Call(context);
  const KernelLog log;
  Call(context);
  PrintCall(context, arguments_, log);
}

void ResolvedCall::Call(const Context& context) const {
  try {
    if (plugin_ == nullptr) return entry_.call(context, arguments_);
    plugin_->call(plugin_->data, context, arguments_);
    TraceKernel(plugin_->slot, Level::kBaseline, plugin_->schema.name);
  } catch (const std::bad_alloc&) {
    Fail(Error::Kind::kOutOfMemory, "out of host memory");
  }
}

void detail::Invoke(OperatorEntry& entry, Mode mode, const Handle& handle, const Config& config,
                    std::initializer_list<Value> arguments) {
  std::optional<std::size_t> slot;
  if (config.has_implementation_index()) slot = config.implementation_index();
  const CallSite site{{arguments.begin(), arguments.size()}, {}};
  NameErrors(entry.name, [&] { ResolvedCall(entry, site, slot).Execute(mode, handle); });
}

}  // namespace infini::ops
