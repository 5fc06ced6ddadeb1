#include "core/torch_plugin.h"

namespace infini::ops {

std::string LoadTorchPlugin() { return "the PyTorch backend is not built"; }

}  // namespace infini::ops
