cmake_minimum_required(VERSION 3.18...3.31)
project(unstall LANGUAGES CXX)

option(UNSTALL_WERROR "Treat compiler warnings as errors" OFF)
option(UNSTALL_MODULE "Build the Python module" ON)
set(UNSTALL_SETS "" CACHE STRING "Instruction sets to build besides the portable one; empty for all that the compiler has")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

add_library(unstall_flags INTERFACE)
if(MSVC)
  target_compile_options(unstall_flags INTERFACE /W3 /fp:precise /permissive- $<$<CXX_COMPILER_ID:MSVC>:/Zc:lambda> $<$<BOOL:${UNSTALL_WERROR}>:/WX>)
else()
  # A multiply and an add that the compiler fused in one tile and not in another would give different bits.
  target_compile_options(unstall_flags INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno $<$<BOOL:${UNSTALL_WERROR}>:-Werror>)
endif()

add_library(unstall_core STATIC
  csrc/attention_tasks.cpp csrc/executor.cpp csrc/machine.cpp csrc/os.cpp csrc/program.cpp csrc/pool.cpp
  csrc/executor_sparse.cpp csrc/sampler.cpp csrc/step.cpp)
target_include_directories(unstall_core PUBLIC csrc)
target_link_libraries(unstall_core PUBLIC unstall_flags Threads::Threads)

# Compiles the kernels for one instruction set. machine.cpp chooses among them at run time.
function(add_kernels name)
  cmake_parse_arguments(KERNELS "" "MSVC;NEWEST" "DEFINE;FLAGS" ${ARGN})
  if(UNSTALL_SETS AND NOT name STREQUAL "portable" AND NOT name IN_LIST UNSTALL_SETS)
    return()
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    if(KERNELS_FLAGS AND NOT KERNELS_MSVC)
      return()
    endif()
    set(KERNELS_FLAGS ${KERNELS_MSVC})
  elseif(KERNELS_FLAGS)
    # A compiler may know a flag whose instructions its assembler lacks, so the newest one is assembled.
    list(JOIN KERNELS_FLAGS " " CMAKE_REQUIRED_FLAGS)
    check_cxx_source_compiles("int main() { __asm__ volatile(\"${KERNELS_NEWEST}\"); }" compiles_${name})
    if(NOT compiles_${name})
      message(WARNING "This compiler is too old for the ${name} kernels, which are left out")
      return()
    endif()
  endif()
  add_library(kernels_${name} OBJECT csrc/kernels/table.cpp)
  target_link_libraries(kernels_${name} PRIVATE unstall_flags)
  target_compile_definitions(kernels_${name} PRIVATE UNSTALL_TABLE=kernels_${name} ${KERNELS_DEFINE})
  target_compile_options(kernels_${name} PRIVATE ${KERNELS_FLAGS})
  if(NOT MSVC)
    # The tiles are unrolled by hand, and -O3 would only make the rest larger.
    target_compile_options(kernels_${name} PRIVATE $<$<CONFIG:Release>:-O2>)
  endif()
  target_sources(unstall_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  target_compile_definitions(unstall_core PRIVATE UNSTALL_HAS_${name})
endfunction()

if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
else()
  string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)
endif()
add_kernels(portable)
if(processor MATCHES "^(x86_64|amd64)$")
  set(avx2 -mfma -mf16c -mavx2)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512vl -mavx512bw)
  add_kernels(avx2 NEWEST "vpaddd %ymm0, %ymm0, %ymm0"
    DEFINE UNSTALL_AVX2 FLAGS ${avx2} MSVC /arch:AVX2)
  add_kernels(avxvnni NEWEST "{vex} vpdpbusd %ymm0, %ymm0, %ymm0"
    DEFINE UNSTALL_AVX2 UNSTALL_VNNI FLAGS ${avx2} -mavxvnni MSVC /arch:AVX2)
  add_kernels(avx512 NEWEST "vpaddw %zmm0, %zmm0, %zmm0"
    DEFINE UNSTALL_AVX512 FLAGS ${avx512} MSVC /arch:AVX512)
  add_kernels(avx512vnni NEWEST "vpdpbusd %zmm0, %zmm0, %zmm0"
    DEFINE UNSTALL_AVX512 UNSTALL_VNNI FLAGS ${avx512} -mavx512vnni MSVC /arch:AVX512)
  add_kernels(avx512bf16 NEWEST "vdpbf16ps %zmm0, %zmm0, %zmm0"
    DEFINE UNSTALL_AVX512 UNSTALL_VNNI UNSTALL_BF16 FLAGS ${avx512} -mavx512vnni -mavx512bf16)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_kernels(neon NEWEST "sdot v0.4s, v0.16b, v0.16b"
    DEFINE UNSTALL_NEON FLAGS -march=armv8.2-a+dotprod)
else()
  message(WARNING "There are no vector kernels for ${processor}, so only the slow portable ones are built")
endif()

if(UNSTALL_MODULE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  if(NOT SKBUILD)
    execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE unstall_core)
  install(TARGETS _native LIBRARY DESTINATION unstall)
endif()
