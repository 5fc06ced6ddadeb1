# Finds the headers that declare an operator, so that there is no list to extend. Writes the
# header that includes them all, and each operator's comment as a docstring for Python.

file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
     ${PROJECT_SOURCE_DIR}/include/infini/ops/*.h)
set(includes "#pragma once\n\n")
set(docs "")
set(native_operators "")
foreach(header IN LISTS headers)
  set(path ${PROJECT_SOURCE_DIR}/include/${header})
  get_filename_component(name ${header} NAME_WE)
  file(READ ${path} text)
  string(REGEX MATCHALL "kSchemas[ \n]*(\\[[0-9]*\\][ \n]*)?[={]" declarations "${text}")
  list(LENGTH declarations count)
  if(count EQUAL 0)
    continue()
  endif()
  if(count GREATER 1 OR NOT text MATCHES "\"${name}[.(]")
    message(FATAL_ERROR "${header} must declare one operator, named ${name}")
  endif()
  if(NOT text MATCHES "((///[^\n]*\n)+)struct [A-Za-z0-9]+[ \n]+: Operator<")
    message(FATAL_ERROR "${header} has no docstring: put a `///` comment directly above "
                        "`struct Name : Operator<Name>`")
  endif()
  string(REGEX REPLACE "(^|\n)/// ?" "\\1" comment "${CMAKE_MATCH_1}")
  list(APPEND native_operators ${name})
  string(APPEND includes "#include \"${header}\"\n")
  string(APPEND docs "{\"${name}\", R\"doc(${comment})doc\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()

file(CONFIGURE OUTPUT include/infini/ops/native_operators.h CONTENT "@includes@" @ONLY)
file(CONFIGURE OUTPUT generated/operator_docs.inc CONTENT "@docs@" @ONLY)
