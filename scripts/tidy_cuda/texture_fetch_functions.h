// Clang 14 includes this for any CUDA source, and CUDA 13 no longer has it.
