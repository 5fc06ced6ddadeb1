# InfiniCore includes "tensor.h" and "base/rms_norm.h". Each such header is all of <infini/ops.h>.

set(short_headers ${PROJECT_BINARY_DIR}/short_headers)
list(TRANSFORM native_operators PREPEND base/ OUTPUT_VARIABLE names)
foreach(name config data_type handle tensor ${names})
  file(CONFIGURE OUTPUT ${short_headers}/${name}.h
       CONTENT "#pragma once\n\n#include <infini/ops.h>\n")
endforeach()

if(WITH_SHORT_HEADERS)
  install(DIRECTORY ${short_headers}/ DESTINATION include)
endif()
