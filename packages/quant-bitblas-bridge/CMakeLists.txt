cmake_minimum_required(VERSION 3.26)
project(quant_bitblas_bridge LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_native native/bindings.cpp native/driver.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION quant_bitblas_bridge)

# pyproject.toml sets this, and adds BitBLAS to the build, when the wheel is to hold operators.
if(QUANT_SHIP_OPERATORS)
  set(staged "${PROJECT_BINARY_DIR}/quant_bitblas_bridge")
  add_custom_target(operators ALL
    COMMAND "${CMAKE_COMMAND}" -E copy_directory "${PROJECT_SOURCE_DIR}/src/quant_bitblas_bridge" "${staged}"
    COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:_native>" "${staged}"
    COMMAND "${Python_EXECUTABLE}" -m quant_bitblas_bridge._generation.shipped operators
    WORKING_DIRECTORY "${PROJECT_BINARY_DIR}" USES_TERMINAL VERBATIM)
  install(DIRECTORY "${PROJECT_BINARY_DIR}/operators" DESTINATION quant_bitblas_bridge PATTERN "*.lock" EXCLUDE)
endif()
