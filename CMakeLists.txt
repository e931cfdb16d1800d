# Builds the stereo_accel._C extension. setup.py runs this; the CUDAARCHS variable narrows it.
cmake_minimum_required(VERSION 3.24)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(EVERY_ARCHITECTURE ON)
endif()
project(stereo_accel LANGUAGES CXX CUDA)

if(EVERY_ARCHITECTURE)
  # sm_86 and sm_89 run sm_80's code, and cards newer than this list compile its PTX.
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS csrc/binding.cpp csrc/cost_volume.cu)
set_target_properties(_C PROPERTIES CXX_STANDARD 17 CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_compile_options(_C PRIVATE
  # Host code in the kernels' file only serves the tests: build it quickly, and let it pun packs.
  "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;-O1;-Xcompiler=-fno-strict-aliasing>"
  # A kernel that uses local memory is slow. Find that out without a GPU.
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-local-memory-usage,--warn-on-spills>")
# Keep our copy of the CUDA runtime apart from PyTorch's.
target_link_options(_C PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
