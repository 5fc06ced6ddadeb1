# The PyTorch backend, a plug-in beside the core. Without WITH_TORCH a Python package still gets
# the operators' names, and the sources from which `python -m infini.ops build-torch` builds it.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

set(platform cpu)
if(accelerator)
  set(platform ${accelerator})
endif()

set(scripts ${PROJECT_SOURCE_DIR}/scripts)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(sources ${torch_boxed_sources})
set(hand_written ${torch_hand_written_sources})
file(GLOB generator CONFIGURE_DEPENDS ${scripts}/*torch*)
file(GLOB public_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/infini/ops/*.h)

add_custom_command(
  OUTPUT generated/stamp
  BYPRODUCTS generated/aten_table.inc
  COMMAND Python::Interpreter -B ${scripts}/generate_torch_ops.py ${generated}
          --platform ${platform} $<$<NOT:$<BOOL:${WITH_TORCH}>>:--without-torch>
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${generated}/aten.h
          ${PROJECT_BINARY_DIR}/include/infini/ops/
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${generated}/torch_backend.txt ${PROJECT_BINARY_DIR}
  COMMAND ${CMAKE_COMMAND} -E touch generated/stamp
  DEPENDS ${generator} ${sources} ${hand_written} ${public_headers} ${generated}/flags.txt
  COMMENT "Generating the ATen operators"
  COMMAND_EXPAND_LISTS VERBATIM)
add_custom_target(infiniops_aten ALL DEPENDS generated/stamp)
install(FILES ${generated}/torch_backend.txt DESTINATION lib)

if(WITH_PYTHON)
  install(FILES ${generated}/_aten.pyi DESTINATION .)
  install(FILES ${generator} DESTINATION share/scripts)
  foreach(folder core primitives runtime torch)
    install(DIRECTORY ../${folder} DESTINATION share/src FILES_MATCHING PATTERN *.h)
  endforeach()
  install(DIRECTORY . DESTINATION share/src/torch FILES_MATCHING PATTERN *.cc)
endif()

if(WITH_TORCH)
  if(WITH_NVIDIA)
    get_filename_component(INFINI_OPS_SDK_ROOT ${CUDAToolkit_BIN_DIR} DIRECTORY)
  endif()
  execute_process(
    COMMAND ${Python_EXECUTABLE} -B ${scripts}/torch_flags.py --platform ${platform}
            --sdk "${INFINI_OPS_SDK_ROOT}"
    OUTPUT_VARIABLE flags COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "([^\n]*)\n([^\n]*)\n$" flags "${flags}")
  separate_arguments(compiler_flags UNIX_COMMAND "${CMAKE_MATCH_1}")
  separate_arguments(linker_flags UNIX_COMMAND "${CMAKE_MATCH_2}")

  # Installing another torch must regenerate the table and the record of the version.
  string(REGEX MATCH "-L([^;]*)/lib" _ "${linker_flags}")
  set(torch_version ${CMAKE_MATCH_1}/version.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts}/torch_flags.py ${torch_version})
  file(SHA1 ${torch_version} torch_identity)

  set(bridge_flags ${compiler_flags})
  list(FILTER bridge_flags INCLUDE REGEX INFINI_OPS_C10)
  list(FILTER compiler_flags EXCLUDE REGEX INFINI_OPS_C10)
  add_library(infiniops_libtorch INTERFACE)
  target_compile_options(infiniops_libtorch INTERFACE ${compiler_flags})
  target_include_directories(infiniops_libtorch INTERFACE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(infiniops_libtorch INTERFACE infiniops ${linker_flags})

  # Two translation units, as torch's headers take most of the time of each.
  add_library(infiniops_torch MODULE ${sources} ${hand_written})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP boxed)
  set_source_files_properties(${hand_written} PROPERTIES UNITY_GROUP hand_written)
  set_target_properties(infiniops_torch PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN)
  target_compile_options(infiniops_torch PRIVATE ${bridge_flags})
  target_include_directories(infiniops_torch PRIVATE ${generated})
  target_link_libraries(infiniops_torch PRIVATE infiniops_libtorch)
  add_dependencies(infiniops_torch infiniops_aten)
  install(TARGETS infiniops_torch LIBRARY DESTINATION lib)
  install(FILES ${generated}/torch_ops_metadata.json DESTINATION .)
endif()
file(CONFIGURE OUTPUT ${generated}/flags.txt CONTENT "@flags@@torch_identity@\n" @ONLY)
