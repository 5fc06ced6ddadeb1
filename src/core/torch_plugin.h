#pragma once

#include <cstddef>
#include <string>

namespace infini::ops {

// Holds kernels that other packages put in torch's dispatcher.
inline constexpr std::size_t kLinkedSlot = 16;

// Loads the PyTorch backend unless it is loaded already. Gives an empty string on success, and
// otherwise the cause and what to do about it.
std::string LoadTorchPlugin();

// `prepare` runs before each attempt to load a backend that is built, with no lock held, and
// answers like `LoadTorchPlugin`. Python uses it to import its own torch first.
void SetTorchPreparation(std::string (*prepare)());

}  // namespace infini::ops
