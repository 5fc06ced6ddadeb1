#pragma once

namespace infini::rt {

class TensorView {};

}  // namespace infini::rt
