# Finds the headers that declare an operator, so that there is no list to extend. Writes the
# header that includes them all, and each operator's comment as a docstring for Python.

file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
     ${PROJECT_SOURCE_DIR}/include/infini/ops/*.h)
set(includes "#pragma once\n\n")
set(docs "")
foreach(header IN LISTS headers)
  set(path ${PROJECT_SOURCE_DIR}/include/${header})
  file(READ ${path} text)
  if(text MATCHES "((///[^\n]*\n)+)struct [A-Za-z0-9]+[ \n]+: Operator<")
    string(REGEX REPLACE "(^|\n)/// ?" "\\1" comment "${CMAKE_MATCH_1}")
    get_filename_component(name ${header} NAME_WE)
    string(APPEND includes "#include \"${header}\"\n")
    string(APPEND docs "{\"${name}\", R\"doc(${comment})doc\"},\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  endif()
endforeach()

file(CONFIGURE OUTPUT include/infini/ops/native_operators.h CONTENT "@includes@" @ONLY)
file(CONFIGURE OUTPUT generated/operator_docs.inc CONTENT "@docs@" @ONLY)
