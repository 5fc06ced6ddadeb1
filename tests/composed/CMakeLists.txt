# Loaded beside libinfiniops, this registers the composed kernels over a stand-in for a vendor.

add_library(infiniops_composed_test MODULE ${composed_sources} vendor.cc)
set_target_properties(infiniops_composed_test PROPERTIES
  UNITY_BUILD ON CXX_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)
target_include_directories(infiniops_composed_test PRIVATE ${PROJECT_SOURCE_DIR}/src .)
target_compile_definitions(infiniops_composed_test PRIVATE
  INFINI_OPS_COMPOSED_RUNTIME=<runtime.h> INFINI_OPS_COMPOSED_PLATFORM=kCambricon)
target_compile_options(infiniops_composed_test PRIVATE -O0)
target_link_libraries(infiniops_composed_test PRIVATE infiniops)
install(TARGETS infiniops_composed_test LIBRARY DESTINATION lib)
