// Clang 14's own version of this does not compile with CUDA 13, and we use no textures.
