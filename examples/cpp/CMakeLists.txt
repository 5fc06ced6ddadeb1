cmake_minimum_required(VERSION 3.24)
project(DecoderLayer LANGUAGES CXX)

option(EXAMPLE_ON_GPU "Run on an NVIDIA GPU instead of the CPU" OFF)
set(INFINI_OPS_SOURCE "" CACHE PATH "Build the library from this checkout instead of finding it")

if(INFINI_OPS_SOURCE)
  add_subdirectory(${INFINI_OPS_SOURCE} infiniops)
else()
  find_package(InfiniOps REQUIRED)
endif()

add_executable(decoder_layer decoder_layer.cc)
target_link_libraries(decoder_layer PRIVATE infini::ops)

if(EXAMPLE_ON_GPU)
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(decoder_layer PRIVATE EXAMPLE_ON_GPU)
  target_link_libraries(decoder_layer PRIVATE CUDA::cudart_static)
endif()
