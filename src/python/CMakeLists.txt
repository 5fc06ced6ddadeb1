find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# From Python 3.12 on, one module serves every later version.
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN infiniops ${python_sources})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
target_include_directories(_core SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/third_party)
target_compile_options(_core PRIVATE ${call_path_options})
target_link_libraries(_core PRIVATE infiniops)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _core LIBRARY DESTINATION .)

# The stubs come from the built module. One that cannot load here (a cross build) goes without.
install(CODE "execute_process(COMMAND [[${Python_EXECUTABLE}]] -B
  [[${PROJECT_SOURCE_DIR}/scripts/generate_stubs.py]] \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\")")
