# One recursive search finds every source, and its path says which build compiles it.

file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     ${PROJECT_SOURCE_DIR}/src/*.cc ${PROJECT_SOURCE_DIR}/src/*.cu)

# Sets `variable` to the sources whose path under `src/` matches `pattern`, but not `EXCEPT`.
function(select_sources variable pattern)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "EXCEPT" "")
  set(sources ${all_sources})
  list(FILTER sources INCLUDE REGEX "${pattern}")
  if(arg_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "${arg_EXCEPT}")
  endif()
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

select_sources(core_sources "^(core|primitives|ops)/")

select_sources(cpu_sources "^cpu/" EXCEPT "\\.(simd|dot|amx)\\.cc$")
select_sources(simd_sources "^cpu/.*\\.simd\\.cc$")
select_sources(dot_sources "^cpu/.*\\.dot\\.cc$")
select_sources(amx_sources "^cpu/.*\\.amx\\.cc$")

select_sources(cuda_like_sources "^gpu/" EXCEPT "/(sm80|sm90)/")
select_sources(sm80_sources "^gpu/" EXCEPT "/(sm90|cuda_like)/")
select_sources(sm90_sources "^gpu/.*/sm90/")

select_sources(composed_sources "^composed/" EXCEPT "/(ascend|cambricon)/")
select_sources(ascend_sources "^composed/ascend/")
select_sources(cambricon_sources "^composed/cambricon/")

select_sources(python_sources "^python/")
select_sources(torch_boxed_sources "^torch/" EXCEPT "^torch/(ops|primitives)/")
select_sources(torch_hand_written_sources "^torch/(ops|primitives)/")
