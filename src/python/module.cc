// `infini.ops._core`: what the package builds its functions, classes and reports from.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "core/dispatch.h"
#include "core/platform.h"
#include "core/torch_plugin.h"
#include "core/trace.h"
#include "infini/ops/pack_weight.h"
#include "python/function.h"
#include "python/gil.h"
#include "python/in_flight.h"
#include "python/torch_shortcut.h"

namespace nb = nanobind;

namespace infini::ops::python {
namespace {

struct Doc {
  std::string_view name;
  std::string_view text;
};

constexpr Doc kDocs[] = {
#include "operator_docs.inc"
};

std::string_view DocOf(std::string_view name) {
  for (const Doc& doc : kDocs) {
    if (doc.name == name) return doc.text;
  }
  return "";
}

// Operator name to `(schemas, comment)`. A schema is `(text, parameters)`, and a parameter is
// `(name, type, default)`.
nb::dict DescribeOperators() {
  nb::dict operators;
  for (const detail::OperatorEntry* entry : NativeOperators()) {
    nb::list schemas;
    for (const Schema& schema : entry->schemas) {
      nb::list parameters;
      for (const Parameter& p : schema.parameters) {
        parameters.append(nb::make_tuple(p.name, p.type_text, p.default_text));
      }
      schemas.append(nb::make_tuple(schema.text, parameters));
    }
    operators[entry->name.c_str()] = nb::make_tuple(schemas, DocOf(entry->name));
  }
  return operators;
}

// A kernel is `(operator or primitive, name, platform, slot, level, priority)`.
nb::list DescribeKernels() {
  nb::list kernels;
  for (const Kernel& kernel : RegisteredKernels()) {
    kernels.append(nb::make_tuple(kernel.op, kernel.name, PlatformName(kernel.platform),
                                  kernel.slot, LevelName(kernel.level), kernel.priority));
  }
  return kernels;
}

std::vector<std::string_view> BuiltPlatforms() {
  std::vector<std::string_view> names;
  for (std::size_t i = 0; i < kPlatformCount; ++i) {
    const auto type = static_cast<Device::Type>(i);
    if (FindPlatform(type) != nullptr) names.push_back(PlatformName(type));
  }
  return names;
}

std::string PrepareTorch() {
  const nb::gil_scoped_acquire gil;
  return nb::cast<std::string>(nb::module_::import_("infini.ops._torch_backend").attr("prepare")());
}

void WaitAndCheckErrors(std::string_view platform, int index, std::uintptr_t stream) {
  const Device device(PlatformNamed(platform), index);
  {
    const GilReleased released;
    CheckErrors(device, reinterpret_cast<void*>(stream));  // NOLINT(performance-no-int-to-ptr)
  }
  if (device.type() != Device::Type::kCpu) ReleaseFinished();
}

void ClearCaches() {
  ReleaseFinished();
  const GilReleased released;  // Freeing device memory waits for the device.
  detail::ClearCaches();
}

void BindDevices(nb::module_& module) {
  module.def("built_platforms", BuiltPlatforms);
  module.def("device_count", [](std::string_view name) {
    const Platform* platform = FindPlatform(PlatformNamed(name));
    return platform == nullptr ? 0 : platform->DeviceCount();
  });
  module.def("describe_device", [](std::string_view name, int index) {
    return PlatformOf({PlatformNamed(name), index}).Describe(index);
  });
  module.def("levels", [](std::string_view name, int index) {
    std::vector<std::string_view> levels;
    for (const Level level : PlatformOf({PlatformNamed(name), index}).Levels(index)) {
      levels.push_back(LevelName(level));
    }
    return levels;
  });
  module.def("active_level", [](std::string_view name, int index) {
    return LevelName(ActiveLevel({PlatformNamed(name), index}));
  });
  module.def(
      "force_level",
      [](std::string_view name, std::optional<std::string_view> level) {
        ForceLevel(PlatformNamed(name), level);
      },
      nb::arg(), nb::arg().none());
  module.def("optional_libraries", [] {
    nb::list rows;
    for (const auto& [name, describe] : OptionalLibraries()) {
      rows.append(nb::make_tuple(name, describe()));
    }
    return rows;
  });
  module.def("grid_limit", GridLimit);
  module.def("set_grid_limit", SetGridLimit);
  module.def("check_errors", WaitAndCheckErrors);
}

void BindOperators(nb::module_& module) {
  module.def("operators", DescribeOperators);
  module.def("packed_row_size", [](std::string_view format, std::int64_t n, std::int64_t k,
                                   std::string_view platform) {
    return PackedRowSize(format, n, k, PlatformNamed(platform));
  });
  module.def("kernels", DescribeKernels);
  // Whether or not this machine has the platform's device.
  module.def("is_native", [](std::string_view op, std::string_view platform) {
    return std::ranges::all_of(detail::FindOperator(op).tables, [&](const auto& target) {
      return target.table->HasNative(PlatformNamed(platform), target.used);
    });
  });
  module.def("make_function", MakeFunction);
  module.def("make_torch_shortcut", MakeTorchShortcut);
  module.def("load_torch_backend", LoadTorchPlugin);
  module.def("clear_caches", ClearCaches);
  module.def("active_slots", [](std::string_view op, std::string_view platform) {
    return detail::ActiveSlots(detail::FindOperator(op), PlatformNamed(platform));
  });
  module.def("kernels_run_by", [](const nb::callable& body) {
    const KernelLog log;
    body();
    return log.kernels();
  });
}

}  // namespace
}  // namespace infini::ops::python

NB_MODULE(_core, module) {
  nb::register_exception_translator([](const std::exception_ptr& failure, void*) {
    try {
      std::rethrow_exception(failure);
    } catch (const infini::ops::Error& error) {
      infini::ops::python::RaiseInPython(error);
    }
  });
  infini::ops::SetTorchPreparation(infini::ops::python::PrepareTorch);
  infini::ops::python::BindDevices(module);
  infini::ops::python::BindOperators(module);
}
