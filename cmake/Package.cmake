# Lets another project say `find_package(InfiniOps)` and link `infini::ops`. The library's own
# dependencies are all private, so the exported target is the whole package.

include(CMakePackageConfigHelpers)

set_target_properties(infiniops PROPERTIES EXPORT_NAME ops)
write_basic_package_version_file(InfiniOpsConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT InfiniOps NAMESPACE infini:: FILE InfiniOpsConfig.cmake
        DESTINATION lib/cmake/InfiniOps)
install(FILES ${PROJECT_BINARY_DIR}/InfiniOpsConfigVersion.cmake DESTINATION lib/cmake/InfiniOps)
