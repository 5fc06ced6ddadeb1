# Compiles the portable kernels with AMD's hipcc for gfx906, the family of Hygon's DCUs: a second
# GPU compiler, with 64 lanes in a warp. Nothing is linked or run.

compile_portable_kernels(objects RUNTIME hip/vendor.h WARP_SIZE 64
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} hipcc -x hip --offload-arch=gfx906 -I${PROJECT_SOURCE_DIR}/tests)
add_custom_target(hip_objects DEPENDS ${objects})
