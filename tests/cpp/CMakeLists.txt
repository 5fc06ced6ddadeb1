find_package(GTest)
if(NOT GTest_FOUND)
  message(WARNING "GoogleTest is not installed, so the C++ tests are left out")
  return()
endif()

function(add_cpp_test name standard)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_STANDARD ${standard})
  target_compile_options(${name} PRIVATE -O0 -Werror -Wpedantic)
  target_link_libraries(${name} PRIVATE infini::ops GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# As a user would build it: C++17, with only the public headers.
add_cpp_test(public_test 17 tensor_test.cc operator_test.cc short_headers_test.cc)
target_include_directories(public_test PRIVATE ${short_headers})

add_cpp_test(own_tensor_view_test 17 own_tensor_view_test.cc)
target_include_directories(own_tensor_view_test PRIVATE fake_runtime)

add_cpp_test(core_test 20 overlap_test.cc schema_test.cc float_formats_test.cc features_test.cc
             levels_test.cc team_size_test.cc)
target_include_directories(core_test PRIVATE ${PROJECT_SOURCE_DIR}/src)

add_cpp_test(decoder_layer 17 ${PROJECT_SOURCE_DIR}/examples/cpp/decoder_layer.cc)

if(WITH_TORCH)
  add_cpp_test(aten_test 17 aten_test.cc)
  add_dependencies(aten_test infiniops_torch)

  add_cpp_test(stream_guard_test 20 stream_guard_test.cc ${PROJECT_SOURCE_DIR}/src/torch/call.cc)
  target_include_directories(stream_guard_test PRIVATE .)
  target_compile_definitions(stream_guard_test PRIVATE
    INFINI_OPS_C10_HEADER=<fake_c10.h> INFINI_OPS_C10_PLATFORM=kCambricon)
  target_link_libraries(stream_guard_test PRIVATE infiniops_libtorch)
endif()
