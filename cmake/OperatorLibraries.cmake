# The platforms whose kernels are `src/composed/` over the vendor's operator library.

# `root` is a cache or environment variable with the SDK's folder, which must have `HEADER`.
function(add_library_platform name root)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "DEFAULT;HEADER" "LIBRARIES")
  string(TOLOWER ${name} lower)
  string(TOUPPER WITH_${name} option)
  if(NOT WITH_CPU)
    message(FATAL_ERROR "${option} needs WITH_CPU, whose kernels sample and pack copies for it")
  endif()
  set(candidates ${${root}} $ENV{${root}} ${arg_DEFAULT})
  list(GET candidates 0 sdk)
  if(NOT EXISTS ${sdk}/include/${arg_HEADER})
    message(FATAL_ERROR "${option} needs the vendor's SDK, but found no include/${arg_HEADER} in "
                        "${sdk}. Set ${root} to its folder.")
  endif()
  set(INFINI_OPS_SDK_ROOT ${sdk} PARENT_SCOPE)

  infini_ops_add_objects(infiniops_${lower} ${composed_sources} ${${lower}_sources})
  target_include_directories(infiniops_${lower} SYSTEM PRIVATE ${sdk}/include)
  target_compile_definitions(infiniops_${lower} PRIVATE
    INFINI_OPS_COMPOSED_RUNTIME=<runtime/${lower}.h> INFINI_OPS_COMPOSED_PLATFORM=k${name})
  # Ascend's libopapi is giving way to these two, and cannot be mixed with them.
  if(EXISTS ${sdk}/lib64/libopapi_math.so AND EXISTS ${sdk}/lib64/libopapi_nn.so)
    list(TRANSFORM arg_LIBRARIES REPLACE "^opapi$" "opapi_math;opapi_nn")
  endif()
  foreach(library IN LISTS arg_LIBRARIES)
    if(NOT EXISTS ${sdk}/lib64/lib${library}.so)
      message(FATAL_ERROR "The SDK in ${sdk} has no lib64/lib${library}.so")
    endif()
    target_link_libraries(infiniops PRIVATE ${sdk}/lib64/lib${library}.so)
  endforeach()
  set_target_properties(infiniops PROPERTIES INSTALL_RPATH ${sdk}/lib64)
endfunction()

if(WITH_CAMBRICON)
  add_library_platform(Cambricon NEUWARE_HOME DEFAULT /usr/local/neuware HEADER cnnl.h
                       LIBRARIES cnrt cnnl)
endif()

if(WITH_ASCEND)
  add_library_platform(Ascend ASCEND_HOME_PATH DEFAULT /usr/local/Ascend/ascend-toolkit/latest
                       HEADER aclnn/acl_meta.h LIBRARIES ascendcl nnopbase opapi)
  # These need the driver's libascend_hal, which a machine that only builds does not have.
  target_link_options(infiniops INTERFACE LINKER:--allow-shlib-undefined)
endif()
