cmake_minimum_required(VERSION 3.24...4.5)
project(kvplug LANGUAGES CXX)

set(KVPLUG_CUDA AUTO CACHE STRING "Build the CUDA executors: AUTO (if nvcc is found), ON or OFF")
option(KVPLUG_WERROR "Treat compiler warnings as errors" OFF)
string(TOUPPER "${KVPLUG_CUDA}" cuda_choice)
if(NOT cuda_choice MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "KVPLUG_CUDA is '${KVPLUG_CUDA}'; it must be AUTO, ON or OFF")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind 3.1 CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(NOT cuda_choice STREQUAL "OFF")
  # CMake alone misses a toolkit whose nvcc is not on PATH.
  find_program(nvcc NAMES $ENV{CUDACXX} nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(NOT nvcc AND cuda_choice STREQUAL "ON")
    message(FATAL_ERROR "KVPLUG_CUDA is ON, but nvcc was not found: put it on PATH or set CUDA_HOME")
  endif()
endif()

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp csrc/checksum.cpp csrc/cpu_executor.cpp csrc/float_filter.cpp csrc/host_memory.cpp csrc/numa.cpp
  csrc/key_bindings.cpp csrc/plan.cpp csrc/sha256_chain.cpp csrc/stream_copy.cpp csrc/slice_scheduler.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
set_target_properties(_native PROPERTIES COMPILE_WARNING_AS_ERROR ${KVPLUG_WERROR})

if(nvcc)
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  enable_language(CUDA)
  find_package(CUDAToolkit 12.0 REQUIRED)
  # The PTX of sm_80 serves every later GPU that is not listed.
  if(DEFINED ENV{CUDAARCHS})
    set(architectures $ENV{CUDAARCHS})
  elseif(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    set(architectures 75-real 80 90-real 100-real 120-real)
  else()
    set(architectures 75-real 80 90-real)
  endif()
  target_sources(_native PRIVATE csrc/gpu_executor.cpp csrc/gpu_runtime.cpp csrc/kernel.cu csrc/slices.cpp csrc/workspace.cpp)
  target_compile_definitions(_native PRIVATE KVPLUG_WITH_CUDA)
  target_link_libraries(_native PRIVATE CUDA::cudart_static)
  # Keeps this copy of cudart from binding to the symbols of torch's.
  target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
  message(STATUS "kvplug: building with CUDA ${CUDAToolkit_VERSION} for ${architectures}")
else()
  message(WARNING "kvplug: building CPU-only (no nvcc, or KVPLUG_CUDA=OFF); GPU copies will go through torch")
endif()

install(TARGETS _native LIBRARY DESTINATION kvplug)
