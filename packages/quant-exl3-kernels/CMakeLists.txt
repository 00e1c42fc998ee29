cmake_minimum_required(VERSION 3.26)
project(quant_exl3_kernels LANGUAGES CXX)

# The shared modules are in cmake/ in an sdist, and at the top of the repository in a clone.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(QuantCuda)
include(QuantModule)

quant_add_module(quant_exl3_kernels
  native/bindings.cpp
  native/cpu/beam.cpp
  native/cpu/codebook.cpp
  native/cpu/dispatch.cpp
  native/cpu/matmul.cpp
  native/cpu/portable.cpp
  native/cpu/search.cpp
  native/cpu/threads.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(_native PRIVATE native/cpu/avx2.cpp native/cpu/avx512.cpp)
  target_compile_definitions(_native PRIVATE EXL3_X86)
  if(MSVC)
    set_source_files_properties(native/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "/arch:AVX2")
    set_source_files_properties(native/cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "/arch:AVX512")
  else()
    # Generic tuning would split every unaligned 256-bit load in older compilers.
    set_source_files_properties(native/cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mtune=skylake")
    set_source_files_properties(native/cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mfma")
  endif()
endif()

if(QUANT_CUDA_ARCHITECTURES)
  target_sources(_native PRIVATE native/cuda/chain.cu native/cuda/dense.cu native/cuda/search.cu native/cuda/stream.cu)
  list(JOIN QUANT_CUDA_ARCHITECTURES " " architectures)
  string(REPLACE "-real" "" architectures "${architectures}")
  set(definitions "EXL3_CUDA_ARCHITECTURES=\"${architectures}\"")
  if("90a-real" IN_LIST QUANT_CUDA_ARCHITECTURES)
    quant_add_hopper_sources(native/cuda/rotate.cu native/cuda/tiled.cu)
    list(APPEND definitions EXL3_HOPPER)
  endif()
  set_source_files_properties(native/bindings.cpp PROPERTIES COMPILE_DEFINITIONS "${definitions}")
endif()
