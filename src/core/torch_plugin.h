#pragma once

#include <string>

namespace infini::ops {

// Loads the PyTorch backend unless it is loaded already. Gives an empty string on success, and
// otherwise the cause and what to do about it.
std::string LoadTorchPlugin();

}  // namespace infini::ops
