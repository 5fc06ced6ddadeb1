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
add_cpp_test(public_test 17 tensor_test.cc operator_test.cc)

add_cpp_test(core_test 20 overlap_test.cc schema_test.cc float_formats_test.cc)
target_include_directories(core_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
