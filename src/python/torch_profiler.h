#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <exception>
#include <string>

namespace infini::ops::python {

// Whether `torch.profiler` is recording. It costs a dictionary look-up and never imports torch.
bool IsTorchProfiling();

// Runs `body` as the event `infini::<name>` if `torch.profiler` is recording.
template <typename Body>
void RecordForTorch(const std::string& name, Body body) {
  if (!IsTorchProfiling()) return body();
  const nanobind::object event =
      nanobind::module_::import_("torch.profiler").attr("record_function")("infini::" + name);
  const auto leave = [&] {
    event.attr("__exit__")(nanobind::none(), nanobind::none(), nanobind::none());
  };
  event.attr("__enter__")();
  try {
    body();
  } catch (const std::exception&) {
    leave();
    throw;
  }
  leave();
}

}  // namespace infini::ops::python
