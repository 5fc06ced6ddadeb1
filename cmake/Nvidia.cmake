set(INFINI_OPS_CUDA_ARCHITECTURES "" CACHE STRING
    "Such as 80;90a. Empty: CMAKE_CUDA_ARCHITECTURES, else this machine's GPUs, else 80;90a")

# For development: with another nvcc, a user is better served by a slow kernel than by none.
option(INFINI_OPS_FORBID_SERIALIZED_WGMMA "Fail if ptxas has to serialize wgmma" ${WITH_TESTS})

if(NOT nvcc)
  message(FATAL_ERROR "WITH_NVIDIA needs nvcc: put it on PATH or set CUDACXX")
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${NVCC})
endif()

set(architectures "")
foreach(wish INFINI_OPS_CUDA_ARCHITECTURES CMAKE_CUDA_ARCHITECTURES)
  if(NOT architectures AND ${wish})
    set(architectures ${${wish}})
  endif()
endforeach()
if(NOT architectures)
  set(architectures $ENV{CUDAARCHS})
endif()
if(architectures MATCHES "^all(-major)?$")
  set(only_major ${CMAKE_MATCH_1})
  list_nvcc_architectures(architectures)
  if(only_major)
    list(FILTER architectures INCLUDE REGEX "0$")
  endif()
elseif(NOT architectures OR architectures STREQUAL "native")
  set(architectures ${gpu_architectures})
endif()
if(NOT architectures)
  set(architectures 80 90a)
endif()
list(TRANSFORM architectures REPLACE "-(real|virtual)$" "")
list(TRANSFORM architectures REPLACE "^90$" "90a")
list(REMOVE_DUPLICATES architectures)

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit 12.0 REQUIRED)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

# Compiles `sources` for the architectures from `oldest` to `newest`.
function(add_cuda_objects name oldest newest sources)
  set(targets "")
  foreach(architecture IN LISTS architectures)
    string(REGEX MATCH "[0-9]+" number ${architecture})
    if(number GREATER_EQUAL oldest AND number LESS_EQUAL newest)
      list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
      if(architecture STREQUAL number)
        # PTX as well, which the driver compiles for later GPUs.
        list(APPEND targets -gencode=arch=compute_${number},code=compute_${number})
      endif()
    endif()
  endforeach()
  if(targets)
    infini_ops_add_objects(${name} ${sources})
    set_target_properties(${name} PROPERTIES CUDA_STANDARD 17)
    target_compile_definitions(${name} PRIVATE
      INFINI_OPS_NVIDIA INFINI_OPS_GPU_RUNTIME="runtime/nvidia.h")
    target_compile_options(${name} PRIVATE ${targets} --expt-relaxed-constexpr
                           -Xcompiler=-Werror=switch -Xfatbin=-compress-all)
  endif()
endfunction()

add_cuda_objects(infiniops_gpu 80 999 "${sm80_sources}")
add_cuda_objects(infiniops_sm90 90 90 "${sm90_sources}")
if(TARGET infiniops_sm90 AND INFINI_OPS_FORBID_SERIALIZED_WGMMA)
  set_property(TARGET infiniops_sm90 PROPERTY CUDA_COMPILER_LAUNCHER
    sh ${CMAKE_CURRENT_LIST_DIR}/forbid_serialized_wgmma.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()
if(NOT TARGET infiniops_gpu)
  message(FATAL_ERROR "The NVIDIA kernels need sm_80 or later, got ${architectures}; "
                      "build with -DWITH_NVIDIA=OFF")
endif()

set_property(SOURCE src/gpu/product/sm80/cublas_lt/library.cu PROPERTY
  COMPILE_DEFINITIONS INFINI_OPS_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")

# The static runtime opens the driver on first use, so the library loads on a machine with none.
target_link_libraries(infiniops PRIVATE CUDA::cudart_static)
