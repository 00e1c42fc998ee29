cmake_minimum_required(VERSION 3.26)
project(quant_machete LANGUAGES CXX)

# The shared modules are in cmake/ in an sdist, and at the top of the repository in a clone.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(QuantCuda)
include(QuantModule)

quant_add_module(quant_machete native/bindings.cpp)

if(QUANT_CUDA_ARCHITECTURES)
  target_sources(_native PRIVATE native/stream.cu native/support.cu native/qqq_stream.cu native/qqq_support.cu
                                 native/rotate.cu native/low_rank.cu)
  list(JOIN QUANT_CUDA_ARCHITECTURES " " architectures)
  string(REPLACE "-real" "" architectures "${architectures}")
  set(definitions "MACHETE_ARCHITECTURES=\"${architectures}\"")
  if("90a-real" IN_LIST QUANT_CUDA_ARCHITECTURES)
    quant_add_hopper_sources(native/tiled.cu native/qqq_tiled.cu)
    list(APPEND definitions MACHETE_HOPPER)
  endif()
  set_source_files_properties(native/bindings.cpp PROPERTIES COMPILE_DEFINITIONS "${definitions}")
endif()
