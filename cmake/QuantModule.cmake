# quant_add_module(PACKAGE SOURCES...) builds PACKAGE/_native with nanobind. It never links torch,
# and uses Python's stable ABI where the interpreter has the parts that nanobind needs (3.12 on).

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

function(quant_add_module package)
  nanobind_add_module(_native STABLE_ABI NB_STATIC NOMINSIZE ${ARGN})
  target_compile_features(_native PRIVATE cxx_std_17)
  target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Keeps the static CUDA runtime apart from the one that torch loads.
    target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
  endif()
  install(TARGETS _native LIBRARY DESTINATION ${package})
endfunction()
