#pragma once

// Views of other libraries' tensors. PyTorch's and NumPy's are read here, without a Python call;
// `infini.ops._intake` translates the rest.

#include <nanobind/nanobind.h>

#include "infini/ops/tensor.h"
#include "python/dlpack.h"

namespace infini::ops::python {

// How the objects of one Python type are read.
struct Route {
  const DLPackExchangeAPI* exchange_api = nullptr;
  bool is_numpy = false;
  bool is_torch = false;
};

Route RouteOf(nanobind::handle object);

// The framework's current stream, which is asked for only if the call needs it.
struct StreamSource {
  void* Current() const;
  // False too if the framework does not show its stream.
  bool Is(void* other) const;

  const DLPackExchangeAPI* exchange_api;  // Null if `stream` is the answer.
  DLDevice device;
  void* stream;
};

Tensor ViewByExchange(nanobind::handle object, const Route& route, StreamSource& stream);
Tensor ViewOfNumPy(nanobind::handle array, bool read_only);

// Of an `infini.ops._intake.Export`, which must outlive the view.
Tensor ViewOfExport(nanobind::handle exported, StreamSource& stream);

}  // namespace infini::ops::python
