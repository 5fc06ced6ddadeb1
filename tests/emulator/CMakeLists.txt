# One library for each warp width. Loaded beside libinfiniops, it registers the portable kernels,
# compiled for the CPU, as a platform of its own.

file(GLOB sources CONFIGURE_DEPENDS *.cc)
set_source_files_properties(${cuda_like_sources} PROPERTIES LANGUAGE CXX)
add_custom_target(emulator)

function(add_emulator warp_size platform)
  set(name emulator${warp_size})
  add_library(${name} MODULE ${cuda_like_sources} ${sources})
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name} PRIVATE INFINI_OPS_GPU_RUNTIME="emulator/runtime.h"
    INFINI_OPS_WARP_SIZE=${warp_size} INFINI_OPS_EMULATED_PLATFORM=${platform})
  # A misaligned load stops a GPU, so it traps here too. Kernels view memory as vectors of any type.
  target_compile_options(${name} PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  # Or GCC calls the missing initializer of an `extern __shared__` array.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-extern-tls-init>)
  target_link_libraries(${name} PRIVATE infiniops)
  add_dependencies(emulator ${name})
endfunction()

# `tests/support/emulator.py` has the same table.
add_emulator(32 kIluvatar)
add_emulator(64 kHygon)
add_emulator(128 kMoore)
