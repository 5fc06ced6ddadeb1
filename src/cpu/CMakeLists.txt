if(NOT WITH_CPU)
  infini_ops_add_objects(infiniops_cpu base/platform.cc)
  return()
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
infini_ops_add_objects(infiniops_cpu ${cpu_sources})
target_link_libraries(infiniops_cpu PRIVATE OpenMP::OpenMP_CXX)
target_link_libraries(infiniops PRIVATE ${OpenMP_CXX_LIBRARIES})

function(add_cpu_level level sources)
  infini_ops_add_objects(infiniops_${level} ${sources})
  target_compile_definitions(infiniops_${level} PRIVATE INFINI_OPS_CPU_LEVEL=${level})
  target_compile_options(infiniops_${level} PRIVATE -fno-math-errno ${ARGN})
endfunction()

# The order matters. The linker keeps its first copy of an inline function, and with the levels
# ascending that copy is never newer than any of its callers.
add_cpu_level(baseline "${simd_sources}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mavx512bf16)
  add_cpu_level(avx2 "${simd_sources}" ${avx2})
  add_cpu_level(avx512 "${simd_sources}" ${avx512})
  add_cpu_level(amx "${amx_sources}" ${avx512} -mamx-tile -mamx-bf16 -mamx-int8)
endif()
