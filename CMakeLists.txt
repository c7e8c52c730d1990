# Builds the ops without Python, as a shared library for libtorch programs:
#
#   cmake -S . -B build/cmake -DCMAKE_PREFIX_PATH=/path/to/libtorch && cmake --build build/cmake
#
# Loading the library registers the ops. A CUDA build of libtorch brings the CUDA kernels.
cmake_minimum_required(VERSION 3.25)
project(torch_naryeltwise LANGUAGES CXX)

# Without a GPU to look at, torch would choose architectures that the kernels do not support.
# tools/cuda_toolkit.py has the same default.
if(NOT TORCH_CUDA_ARCH_LIST AND "$ENV{TORCH_CUDA_ARCH_LIST}" STREQUAL "")
  execute_process(COMMAND nvidia-smi --list-gpus RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
  if(no_gpu)
    set(TORCH_CUDA_ARCH_LIST "7.5;8.0;9.0+PTX")
  endif()
endif()

find_package(Torch REQUIRED)
# torch notes the standard that its headers need, but does not pass it on.
get_target_property(CMAKE_CXX_STANDARD torch CXX_STANDARD)
set(CMAKE_CUDA_STANDARD 17)  # The .cu files include none of them.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# torch's headers cost 10 s for each file that is compiled alone.
option(CMAKE_UNITY_BUILD "Compile the C++ files of each target as one" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
include_directories(csrc)
link_libraries(torch)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fopenmp-simd;-Wno-psabi>")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER sources EXCLUDE REGEX "csrc/(backends|cuda|python)/")
set(stand_in ${PROJECT_SOURCE_DIR}/csrc/backends/no_cuda.cpp)
if(TARGET torch_cuda)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS
       csrc/backends/cuda_*.cpp csrc/cuda/*.cpp csrc/cuda/*.cu)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  list(APPEND sources ${cuda_sources})
else()
  list(APPEND sources ${stand_in})
endif()
add_library(torch_naryeltwise SHARED ${sources})
target_compile_definitions(torch_naryeltwise PRIVATE CPU_CAPABILITY=DEFAULT CPU_CAPABILITY_DEFAULT)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS csrc/cpu/*.cpp)
  set(AVX2_flags -mavx2 -mfma -mf16c)
  set(AVX512_flags ${AVX2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  # In link order: of an inline function that several of them hold, the linker keeps the first.
  foreach(name AVX2 AVX512)
    add_library(${name} OBJECT ${kernels})
    target_compile_definitions(${name} PRIVATE CPU_CAPABILITY=${name} CPU_CAPABILITY_${name})
    target_compile_options(${name} PRIVATE ${${name}_flags})
    target_link_libraries(torch_naryeltwise PRIVATE ${name})
  endforeach()
endif()

# No symbol of the library is named, so the linker would drop it.
target_link_options(torch_naryeltwise INTERFACE LINKER:--no-as-needed)

if(PROJECT_IS_TOP_LEVEL)
  add_executable(example examples/libtorch/main.cpp)
  target_link_libraries(example PRIVATE torch_naryeltwise)
  enable_testing()
  add_test(NAME example COMMAND example)
endif()
