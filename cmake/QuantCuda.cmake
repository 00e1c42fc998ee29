# Decides whether, and for which GPUs, a package builds its CUDA code.
#
# QUANT_CUDA, as a CMake or environment variable:
#   auto     the GPUs of this machine; none if it has no GPU or no nvcc (default)
#   release  every architecture that the release wheels hold
#   off      none
#   80,90a   exactly these
#
# Sets QUANT_CUDA_ARCHITECTURES, which is empty if no CUDA code is to be built.

if(NOT DEFINED QUANT_CUDA)
  set(QUANT_CUDA "$ENV{QUANT_CUDA}")
endif()

function(_quant_visible_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE status ERROR_QUIET)
  set(found "")
  if(status EQUAL 0)
    string(REPLACE "." "" listing "${listing}")
    string(REGEX MATCHALL "[0-9]+" found "${listing}")
    list(FILTER found EXCLUDE REGEX "^[1-7][0-9]$")
    list(REMOVE_DUPLICATES found)
    list(TRANSFORM found REPLACE "^90$" "90a")
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

set(QUANT_CUDA_ARCHITECTURES "")
if(QUANT_CUDA STREQUAL "" OR QUANT_CUDA STREQUAL "auto")
  _quant_visible_gpus(QUANT_CUDA_ARCHITECTURES)
  if(QUANT_CUDA_ARCHITECTURES)
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      message(WARNING "This machine has a GPU but no nvcc: building the CPU kernels only")
      set(QUANT_CUDA_ARCHITECTURES "")
    endif()
  endif()
  list(TRANSFORM QUANT_CUDA_ARCHITECTURES APPEND "-real")
elseif(QUANT_CUDA STREQUAL "release")
  set(QUANT_CUDA_ARCHITECTURES 80 86-real 89-real 90a-real 120-real)
elseif(QUANT_CUDA MATCHES "^[0-9]+a?(,[0-9]+a?)*$")
  string(REPLACE "," ";" QUANT_CUDA_ARCHITECTURES "${QUANT_CUDA}")
  list(TRANSFORM QUANT_CUDA_ARCHITECTURES APPEND "-real")
elseif(NOT QUANT_CUDA STREQUAL "off")
  message(FATAL_ERROR "QUANT_CUDA is '${QUANT_CUDA}'; use auto, release, off or a list such as 80,90a")
endif()

if(QUANT_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${QUANT_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
    set(problem "The CUDA kernels need nvcc 12.5 or later, and this is ${CMAKE_CUDA_COMPILER_VERSION}")
    if(NOT QUANT_CUDA MATCHES "^(auto)?$")
      message(FATAL_ERROR "${problem}")
    endif()
    message(WARNING "${problem}: building the CPU kernels only")
    set(QUANT_CUDA_ARCHITECTURES "")
  endif()
  include_directories("${CMAKE_CURRENT_LIST_DIR}/cuda")
endif()

# quant_add_hopper_sources(SOURCES...) adds code with wgmma in it, which exists on sm_90a alone, to _native.
function(quant_add_hopper_sources)
  add_library(hopper OBJECT ${ARGN})
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON
                                          CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(_native PRIVATE hopper)
endfunction()
