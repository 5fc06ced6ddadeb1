#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "infini/ops/error.h"
#include "infini/ops/handle.h"
#include "infini/ops/tensor.h"
#include "infini/ops/value.h"

namespace infini::ops {

class Arguments;
struct Context;

namespace detail {

class OperatorEntry;

enum class Mode { kRun, kCheckOnly };

OperatorEntry& FindOperator(std::string_view name);
void Invoke(OperatorEntry& entry, Mode mode, const Handle& handle, const Config& config,
            std::initializer_list<Value> arguments);
std::vector<std::size_t> ActiveSlots(OperatorEntry& entry, Device::Type type);
void ClearCaches();

template <typename Op, typename = void>
struct NameOf {
  static constexpr std::string_view kValue =
      Op::kSchemas[0].substr(0, Op::kSchemas[0].find_first_of(".("));
};
template <typename Op>
struct NameOf<Op, std::void_t<decltype(Op::kName)>> {
  static constexpr std::string_view kValue = Op::kName;
};

template <typename Void, typename Op, typename... Inputs>
inline constexpr bool kMakesOutput = false;
template <typename Op, typename... Inputs>
inline constexpr bool
    kMakesOutput<std::void_t<decltype(Op::MakeOutput(std::declval<Inputs&>()...))>, Op, Inputs...> =
        true;

template <typename T>
using Not = std::bool_constant<!std::is_same_v<std::decay_t<T>, Handle> &&
                               !std::is_same_v<std::decay_t<T>, Config>>;

// Keeps the overloads without a handle or a config from swallowing one as an argument.
template <typename... Args>
using IfArguments = std::enable_if_t<std::conjunction_v<Not<Args>...>>;

}  // namespace detail

/// The base of every operator. `Op` lists its signatures in `kSchemas`, in PyTorch's notation.
///
/// In a schema, `Tensor(a!)` is written to, and an input marked `Tensor(a)` may be exactly that
/// output; any other overlap with an output is an error. Parameters with a default may be left
/// out from the back of the inputs. `?` takes `std::optional` or `std::nullopt`, and a list takes
/// a `std::vector`.
template <typename Op>
class Operator {
 public:
  /// Checks the arguments and runs the operator on the handle's stream. An operator that has a
  /// `MakeOutput` for these arguments allocates its output and returns it.
  template <typename... Args>
  static auto Call(const Handle& handle, const Config& config, Args&&... args) {
    if constexpr (detail::kMakesOutput<void, Op, Args...>) {
      auto out = Op::MakeOutput(args...);
      Invoke(detail::Mode::kRun, handle, config, args..., out);
      return out;
    } else {
      Invoke(detail::Mode::kRun, handle, config, args...);
    }
  }

  template <typename... Args, typename = detail::IfArguments<Args...>>
  static auto Call(const Handle& handle, Args&&... args) {
    return Call(handle, Config{}, args...);
  }

  template <typename... Args, typename = detail::IfArguments<Args...>>
  static auto Call(Args&&... args) {
    return Call(Handle{}, Config{}, args...);
  }

  /// Allocates the output that `Call` would return for these arguments, and runs nothing.
  template <typename... Args, typename Self = Op>
  static auto MakeReturnValue(Args&&... args) -> decltype(Self::MakeOutput(args...)) {
    return Self::MakeOutput(args...);
  }

  /// Checks the arguments without running, and gives an object that runs with this config.
  template <typename... Args>
  static std::unique_ptr<Op> Make(const Config& config, Args&&... args) {
    Invoke(detail::Mode::kCheckOnly, Handle{}, config, args...);
    auto op = std::make_unique<Op>();
    op->config_ = config;
    return op;
  }

  template <typename... Args, typename = detail::IfArguments<Args...>>
  static std::unique_ptr<Op> Make(Args&&... args) {
    return Make(Config{}, args...);
  }

  /// Runs on these arguments, which need not be the ones given to `Make`.
  template <typename... Args>
  auto operator()(const Handle& handle, Args&&... args) const {
    return Call(handle, config_, args...);
  }

  template <typename... Args, typename = detail::IfArguments<Args...>>
  auto operator()(Args&&... args) const {
    return Call(Handle{}, config_, args...);
  }

  /// The slots that can run on this platform, ascending; none if it has no device here.
  static std::vector<std::size_t> active_implementation_indices(Device::Type type) {
    return detail::ActiveSlots(Entry(), type);
  }

  /// Frees the whole library's idle scratch memory. It is always safe: a captured graph keeps what
  /// it needs to replay.
  static void clear_cache() { detail::ClearCaches(); }

 private:
  static detail::OperatorEntry& Entry() {
    static detail::OperatorEntry& entry = detail::FindOperator(detail::NameOf<Op>::kValue);
    return entry;
  }

  template <typename... Args>
  static void Invoke(detail::Mode mode, const Handle& handle, const Config& config, Args&... args) {
    detail::Invoke(Entry(), mode, handle, config, {detail::Boxed(args).value()...});
  }

  Config config_;
};

}  // namespace infini::ops
