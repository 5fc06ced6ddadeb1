#include "core/platform.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "core/atomic_list.h"
#include "core/check.h"
#include "infini/ops/operator.h"

namespace infini::ops {
namespace {

using Type = Device::Type;

constexpr std::string_view kPlatformNames[kPlatformCount] = {
    "cpu", "nvidia", "cambricon", "ascend", "metax", "moore", "iluvatar", "hygon"};
constexpr std::string_view kLevelNames[] = {"baseline", "avx2", "avx_vnni", "avx512_vnni", "avx512",
                                            "amx",      "i8mm", "portable", "sm80",        "sm90"};

const Platform* platforms[kPlatformCount];
// An atomic `optional` would need libatomic with Clang.
std::atomic<int> forced_levels[kPlatformCount];  // One more than the level, or 0 for none.
std::atomic<std::int64_t> grid_limit = kLargestGrid;
AtomicList<void (*)()> caches;
AtomicList<OptionalLibrary> libraries;

std::size_t IndexOf(Type type) {
  const auto index = static_cast<std::uint8_t>(type);
  Require(index < kPlatformCount, "there is no device type numbered ", static_cast<int>(type));
  return index;
}

// A level that the user asked for by name, which need not be one.
struct LevelRequest {
  std::string_view source;
  std::string_view name;
  std::optional<Level> level;
};

LevelRequest RequestNamed(std::string_view source, std::string_view name) {
  for (std::size_t i = 0; i < std::size(kLevelNames); ++i) {
    if (kLevelNames[i] == name) return {source, name, static_cast<Level>(i)};
  }
  return {source, name, std::nullopt};
}

// The name is a copy that is never freed: calls may still run while the process exits.
LevelRequest RequestIn(const char* variable) {
  const char* const setting = std::getenv(variable);
  return RequestNamed(variable, setting != nullptr ? strdup(setting) : "");
}

Level Grant(const LevelRequest& request, Device device, Span<Level> levels) {
  for (const Level level : levels) {
    if (level == request.level) return level;
  }
  std::string choices;
  for (const Level level : levels) choices += Join({choices.empty() ? "" : ", ", LevelName(level)});
  Fail(Error::Kind::kUnsupported, request.source, " must be a level that ", device, " has (",
       choices, "), got '", request.name, "'");
}

}  // namespace

bool RegisterPlatform(Type type, const Platform* platform) noexcept {
  platforms[static_cast<std::size_t>(type)] = platform;
  return true;
}

const Platform* FindPlatform(Type type) { return platforms[IndexOf(type)]; }

bool HasDevice(Type type) {
  return FindPlatform(type) != nullptr && FindPlatform(type)->DeviceCount() > 0;
}

const Platform& PlatformOf(Device device) {
  const Platform* platform = FindPlatform(device.type());
  if (platform == nullptr) {
    Fail(Error::Kind::kUnsupported, "this build has no support for ", PlatformName(device.type()),
         "; rebuild where its compiler and a device are found, or turn on its WITH_ option");
  }
  const int count = platform->DeviceCount();
  if (device.index() < 0 || device.index() >= count) {
    Fail(Error::Kind::kUnsupported, "there is no device ", PlatformName(device.type()), ":",
         device.index(), "; this machine has ", count);
  }
  return *platform;
}

std::string_view PlatformName(Type type) { return kPlatformNames[IndexOf(type)]; }

Type PlatformNamed(std::string_view name) {
  for (std::size_t i = 0; i < kPlatformCount; ++i) {
    if (kPlatformNames[i] == name) return static_cast<Type>(i);
  }
  if (name == "cuda") return CudaLikePlatform();
  if (name == "mlu") return Type::kCambricon;
  if (name == "npu") return Type::kAscend;
  if (name == "musa") return Type::kMoore;
  Fail(Error::Kind::kArgument,
       "device must be cpu, nvidia, cambricon, ascend, metax, moore, iluvatar, hygon, cuda, mlu, "
       "npu or musa, got '",
       name, "'");
}

Type CudaLikePlatform() {
  for (const Type type : {Type::kMetax, Type::kIluvatar, Type::kHygon}) {
    if (FindPlatform(type) != nullptr) return type;
  }
  return Type::kNvidia;
}

std::string Device::ToString() const {
  if (*this == Device()) return "cpu";
  return Join({PlatformName(type_), ":", index_});
}

std::string_view LevelName(Level level) { return kLevelNames[static_cast<std::size_t>(level)]; }

Level ActiveLevel(const Platform& platform, Device device) {
  static const LevelRequest kSettings[] = {RequestIn("INFINI_OPS_CPU_ISA"),
                                           RequestIn("INFINI_OPS_GPU_LEVEL")};
  const Span<Level> levels = platform.Levels(device.index());
  if (const int forced = forced_levels[IndexOf(device.type())].load(std::memory_order_relaxed)) {
    const auto level = static_cast<Level>(forced - 1);
    return Grant({"level", LevelName(level), level}, device, levels);
  }
  const LevelRequest& setting = kSettings[device.type() == Type::kCpu ? 0 : 1];
  return setting.name.empty() ? levels[levels.size() - 1] : Grant(setting, device, levels);
}

void ForceLevel(Device device, std::optional<std::string_view> name) {
  std::optional<Level> level;
  if (name) {
    level = Grant(RequestNamed("level", *name), device, PlatformOf(device).Levels(device.index()));
  }
  forced_levels[IndexOf(device.type())] = level ? static_cast<int>(*level) + 1 : 0;
}

std::int64_t GridLimit() { return grid_limit.load(std::memory_order_relaxed); }

void SetGridLimit(std::int64_t blocks) {
  Require(blocks >= 1 && blocks <= kLargestGrid, "blocks must be from 1 to ", kLargestGrid,
          ", got ", blocks);
  grid_limit = blocks;
}

DeviceGuard::DeviceGuard(Device device)
    : platform_(PlatformOf(device)),
      index_(device.index()),
      previous_(platform_.ExchangeDevice(index_)) {}

DeviceGuard::~DeviceGuard() {
  if (previous_ == index_) return;
  try {
    platform_.ExchangeDevice(previous_);
  } catch (const Error&) {
    // The device is lost, and the next call on it says so.
  }
}

void CheckErrors(Device device, void* stream) {
  const DeviceGuard guard(device);
  guard.platform().CheckErrors(device.index(), stream);
}

std::unique_ptr<StreamMark> MarkStream(Device device, void* stream) {
  const DeviceGuard guard(device);
  return guard.platform().Mark(stream);
}

bool RegisterCache(void (*clear)()) noexcept {
  caches.Append(clear);
  return true;
}

bool RegisterLibrary(const OptionalLibrary& library) noexcept {
  libraries.Append(library);
  return true;
}

std::vector<OptionalLibrary> OptionalLibraries() {
  std::vector<OptionalLibrary> all;
  for (const OptionalLibrary& library : libraries) all.push_back(library);
  return all;
}

void detail::ClearCaches() {
  for (const auto clear : caches) clear();
}

}  // namespace infini::ops
