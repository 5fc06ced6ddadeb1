cmake_minimum_required(VERSION 3.24)
project(InfiniOps VERSION 0.1.0 LANGUAGES CXX)

include(cmake/NvidiaDetection.cmake)

option(WITH_CPU "Build the CPU kernels" ON)
option(WITH_NVIDIA "Build the NVIDIA kernels" ${has_nvidia})
option(WITH_ILUVATAR "Build the GPU kernels for Iluvatar" OFF)
option(WITH_METAX "Build the GPU kernels for MetaX" OFF)
option(WITH_MOORE "Build the GPU kernels for Moore Threads" OFF)
option(WITH_HYGON "Build the GPU kernels for Hygon" OFF)
option(WITH_CAMBRICON "Build the kernels for Cambricon, on CNNL" OFF)
option(WITH_ASCEND "Build the kernels for Ascend, on aclnn" OFF)
option(WITH_TORCH "Build the PyTorch backend against the installed torch" OFF)
option(WITH_PYTHON "Build the Python extension module" OFF)
include(CMakeDependentOption)
cmake_dependent_option(WITH_SHORT_HEADERS "Also install the headers that InfiniCore includes"
                       ON "NOT SKBUILD" OFF)
option(WITH_TESTS "Build the C++ tests" OFF)
option(WITH_PORTABILITY_TESTS "Offer the targets emulator and hip_objects" OFF)
option(WITH_FUZZERS "Build the fuzzers; see scripts/check_sanitizers.sh" OFF)

set(accelerator "")
foreach(name nvidia iluvatar metax moore hygon cambricon ascend)
  string(TOUPPER WITH_${name} option)
  if(${option} AND accelerator)
    message(FATAL_ERROR "A build has one accelerator, but both ${accelerator} and ${name} are on")
  elseif(${option})
    set(accelerator ${name})
  endif()
endforeach()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The kernels unroll by hand what pays, and the rest gains nothing from -O3 but build time.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch;-fno-semantic-interposition>")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/OperatorHeaders.cmake)
include(cmake/ShortHeaders.cmake)
include(cmake/Sources.cmake)

add_library(infiniops SHARED ${core_sources})
add_library(infini::ops ALIAS infiniops)
target_include_directories(infiniops
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
         $<INSTALL_INTERFACE:include>
  PRIVATE src)
set_property(SOURCE src/primitives/product/formats/format.cc PROPERTY
  COMPILE_DEFINITIONS INFINI_OPS_VERSION="${PROJECT_VERSION}")
target_compile_features(infiniops PUBLIC cxx_std_17)
target_link_libraries(infiniops PRIVATE ${CMAKE_DL_LIBS})
target_link_options(infiniops PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:-Bsymbolic-functions)

# GCC copies a `Tensor` with `rep movs`, whose start-up was a sixth of a small call on an AMD EPYC.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mstringop-strategy=libcall has_stringop_strategy)
set(call_path_options $<$<BOOL:${has_stringop_strategy}>:-mstringop-strategy=libcall;-fno-plt>)
target_compile_options(infiniops PRIVATE ${call_path_options})

# Compiles a back end's sources with options of their own, into the one shared library.
function(infini_ops_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  target_sources(infiniops PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_subdirectory(src/cpu)
if(WITH_NVIDIA)
  include(cmake/Nvidia.cmake)
endif()
include(cmake/CudaLike.cmake)
include(cmake/OperatorLibraries.cmake)
if(WITH_TORCH AND PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  # The backend links to the library, so building only the target `infiniops` leaves it out.
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${CMAKE_COMMAND}]]
    --build [[${PROJECT_BINARY_DIR}]] --target infiniops_torch)")
endif()
# Before the extension module, whose installation loads the library to write the stubs.
install(TARGETS infiniops EXPORT InfiniOps LIBRARY DESTINATION lib)
if(WITH_PYTHON)
  add_subdirectory(src/python)
endif()
if(WITH_TORCH OR WITH_PYTHON)
  add_subdirectory(src/torch)
endif()
if(WITH_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/composed)
endif()
if(WITH_PORTABILITY_TESTS)
  add_subdirectory(tests/emulator EXCLUDE_FROM_ALL)
  add_subdirectory(tests/hip EXCLUDE_FROM_ALL)
endif()
if(WITH_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()

install(DIRECTORY include/ ${PROJECT_BINARY_DIR}/include/ DESTINATION include)
include(cmake/Package.cmake)
