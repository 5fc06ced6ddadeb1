#pragma once

/// \file
/// The whole public interface. Link with `-linfiniops`.

/// \mainpage
/// Each operator is a struct in infini::ops, called through infini::ops::Operator on
/// infini::ops::Tensor views. The [guide](../../docs/cpp.html) shows how to link and call.

#include "infini/ops/operator.h"
#include "infini/ops/tensor_view.h"

// Written by the build: one line for each header that declares an operator.
#include "infini/ops/native_operators.h"

#if __has_include("infini/ops/aten.h")
#include "infini/ops/aten.h"
#endif
