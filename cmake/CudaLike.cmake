# The platforms that compile `src/gpu/` with a CUDA-like compiler of their own.

set(INFINI_OPS_WARP_SIZE "" CACHE STRING "Lanes in a warp, if not the platform's usual number")

# Compiles the portable kernels into `objects_variable`. These are custom commands because CMake's
# CUDA language passes options that the vendors' compilers reject. The runtime header comes
# first, as nvcc has it, so that the core's headers find the device's `memcpy` and math functions.
function(compile_portable_kernels objects_variable)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RUNTIME;WARP_SIZE" "COMMAND")
  set(gpu ${PROJECT_SOURCE_DIR}/src/gpu)
  set(objects "")
  foreach(source IN LISTS cuda_like_sources)
    file(RELATIVE_PATH name ${gpu} ${source})
    string(MAKE_C_IDENTIFIER ${name} stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${stem}.o)
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
      COMMENT "Building GPU object ${name}"
      COMMAND ${arg_COMMAND} -std=c++17 -O2 -DNDEBUG
              -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
              -DINFINI_OPS_GPU_RUNTIME=<${arg_RUNTIME}> -DINFINI_OPS_WARP_SIZE=${arg_WARP_SIZE}
              -include ${arg_RUNTIME} -MD -MF ${object}.d -c ${source} -o ${object})
    list(APPEND objects ${object})
  endforeach()
  set(${objects_variable} ${objects} PARENT_SCOPE)
endfunction()

# Sets the cache variable `root` and `INFINI_OPS_SDK_ROOT` to the first SDK that has a compiler at
# one of `COMPILERS`, and `compiler` to that. `root` and `ENVIRONMENT` may be environment variables.
function(find_vendor_sdk option root)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "DEFAULT" "ENVIRONMENT;COMPILERS")
  set(candidates ${${root}})
  if(NOT candidates)
    foreach(variable ${root} ${arg_ENVIRONMENT})
      list(APPEND candidates $ENV{${variable}})
    endforeach()
    list(APPEND candidates ${arg_DEFAULT})
  endif()
  foreach(candidate IN LISTS candidates)
    list(TRANSFORM arg_COMPILERS PREPEND ${candidate}/ OUTPUT_VARIABLE patterns)
    file(GLOB found ${patterns})
    if(found)
      list(GET found 0 first)
      set(compiler ${first} PARENT_SCOPE)
      set(${root} ${candidate} CACHE PATH "The SDK of ${option}" FORCE)
      set(INFINI_OPS_SDK_ROOT ${candidate} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  list(JOIN candidates ", " places)
  list(GET arg_COMPILERS 0 wanted)
  message(FATAL_ERROR "${option} needs the vendor's SDK, but found no ${wanted} in ${places}. "
                      "Set ${root} to its folder.")
endfunction()

# Adds the platform whose runtime header is `src/runtime/<name>.h` to the library.
function(add_cuda_like_platform name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ROOT;WARP_SIZE" "COMMAND;LIBRARIES")
  if(INFINI_OPS_WARP_SIZE)
    set(arg_WARP_SIZE ${INFINI_OPS_WARP_SIZE})
  endif()
  compile_portable_kernels(objects RUNTIME runtime/${name}.h WARP_SIZE ${arg_WARP_SIZE}
                           COMMAND ${arg_COMMAND} -I${arg_ROOT}/include)
  target_sources(infiniops PRIVATE ${objects})
  foreach(library IN LISTS arg_LIBRARIES)
    find_library(${name}_${library} ${library} PATHS ${arg_ROOT} PATH_SUFFIXES lib64 lib
                 NO_DEFAULT_PATH)
    if(NOT ${name}_${library})
      message(FATAL_ERROR "The SDK in ${arg_ROOT} has no library ${library} in lib64 or lib")
    endif()
    target_link_libraries(infiniops PRIVATE ${${name}_${library}})
  endforeach()
  set_target_properties(infiniops PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

if(WITH_ILUVATAR)
  set(ILUVATAR_ARCH ivcore20 CACHE STRING "The Iluvatar architecture")
  find_vendor_sdk(WITH_ILUVATAR COREX_ROOT DEFAULT /usr/local/corex COMPILERS bin/clang++)
  add_cuda_like_platform(iluvatar ROOT ${COREX_ROOT} WARP_SIZE 64 LIBRARIES cudart cublas
    COMMAND ${compiler} -x ivcore --cuda-path=${COREX_ROOT} --cuda-gpu-arch=${ILUVATAR_ARCH} -fPIC)
endif()

if(WITH_METAX)
  find_vendor_sdk(WITH_METAX MACA_PATH DEFAULT /opt/maca COMPILERS mxgpu_llvm/bin/mxcc)
  add_cuda_like_platform(metax ROOT ${MACA_PATH} WARP_SIZE 64 LIBRARIES mcruntime mcblas
    COMMAND ${CMAKE_COMMAND} -E env MACA_PATH=${MACA_PATH} ${compiler} -x maca -fPIC)
endif()

if(WITH_MOORE)
  set(MOORE_ARCH 31 CACHE STRING "The Moore Threads architecture: 31 or later")
  if(MOORE_ARCH LESS 31)
    message(FATAL_ERROR "MOORE_ARCH must be 31 or later, got ${MOORE_ARCH}: there a shuffle does "
                        "not span a warp, and sums would be wrong")
  endif()
  find_vendor_sdk(WITH_MOORE MUSA_ROOT ENVIRONMENT MUSA_HOME MUSA_PATH DEFAULT /usr/local/musa
                  COMPILERS bin/mcc)
  # mcc does not always find the C++ library that the rest is compiled against.
  set(folders ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(FILTER folders INCLUDE REGEX "c\\+\\+")
  list(TRANSFORM folders PREPEND -idirafter)
  add_cuda_like_platform(moore ROOT ${MUSA_ROOT} WARP_SIZE 32 LIBRARIES musart musa mublas
    COMMAND ${compiler} -x musa --cuda-gpu-arch=mp_${MOORE_ARCH} ${folders} -fPIC)
endif()

if(WITH_HYGON)
  find_vendor_sdk(WITH_HYGON DTK_ROOT DEFAULT /opt/dtk COMPILERS cuda/bin/nvcc cuda/cuda*/bin/nvcc)
  find_program(ROCMINFO rocminfo HINTS ${DTK_ROOT}/bin)
  set(agents "")
  if(ROCMINFO)
    execute_process(COMMAND ${ROCMINFO} OUTPUT_VARIABLE agents ERROR_QUIET)
  endif()
  string(REGEX MATCH "gfx[0-9a-f]+" architecture "${agents} gfx936")
  set(HYGON_ARCH ${architecture} CACHE STRING "The Hygon architecture: this machine's, or gfx936")
  cmake_path(GET compiler PARENT_PATH tools)
  cmake_path(GET tools PARENT_PATH toolkit)
  add_cuda_like_platform(hygon ROOT ${toolkit} WARP_SIZE 64 LIBRARIES cudart cublas
    COMMAND ${CMAKE_COMMAND} -E env CUDA_PATH=${toolkit} PATH=${tools}:$ENV{PATH}
            ${compiler} -arch=${HYGON_ARCH} --expt-relaxed-constexpr -Xcompiler=-fPIC)
endif()
