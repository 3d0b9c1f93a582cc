cmake_minimum_required(VERSION 3.18...3.31)
project(unstall LANGUAGES CXX)

option(UNSTALL_WERROR "Treat compiler warnings as errors" OFF)
option(UNSTALL_MODULE "Build the Python module" ON)
option(UNSTALL_PORTABLE "Build the portable kernels too, which run on any processor" ON)
set(UNSTALL_SETS "" CACHE STRING "Vector instruction sets to build: a list, `best` for this processor's, or empty for all")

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
# Contraction is off: a multiply and an add that were fused in one tile and not in another would give different bits.
if(MSVC)
  target_compile_options(unstall_flags INTERFACE /W3 /fp:precise /permissive- $<$<BOOL:${UNSTALL_WERROR}>:/WX>
    $<IF:$<CXX_COMPILER_ID:MSVC>,/Zc:lambda,/clang:-ffp-contract=off>)
else()
  target_compile_options(unstall_flags INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno $<$<BOOL:${UNSTALL_WERROR}>:-Werror>)
endif()

# What each instruction set is compiled with. NEWEST is its latest instruction, and MSVC the flag for that compiler.
set(avx2_flags -mfma -mf16c -mavx2)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512vl -mavx512bw)
set(avx2_recipe NEWEST "vpaddd %ymm0, %ymm0, %ymm0"
  DEFINE UNSTALL_AVX2 FLAGS ${avx2_flags} MSVC /arch:AVX2)
set(avxvnni_recipe NEWEST "{vex} vpdpbusd %ymm0, %ymm0, %ymm0"
  DEFINE UNSTALL_AVX2 UNSTALL_VNNI FLAGS ${avx2_flags} -mavxvnni MSVC /arch:AVX2)
set(avx512_recipe NEWEST "vpaddw %zmm0, %zmm0, %zmm0"
  DEFINE UNSTALL_AVX512 FLAGS ${avx512_flags} MSVC /arch:AVX512)
set(avx512vnni_recipe NEWEST "vpdpbusd %zmm0, %zmm0, %zmm0"
  DEFINE UNSTALL_AVX512 UNSTALL_VNNI FLAGS ${avx512_flags} -mavx512vnni MSVC /arch:AVX512)
set(avx512bf16_recipe NEWEST "vdpbf16ps %zmm0, %zmm0, %zmm0"
  DEFINE UNSTALL_AVX512 UNSTALL_VNNI UNSTALL_BF16 FLAGS ${avx512_flags} -mavx512vnni -mavx512bf16)
set(neon_recipe NEWEST "sdot v0.4s, v0.16b, v0.16b" DEFINE UNSTALL_NEON)
if(NOT APPLE)  # where the dot product is part of the baseline
  list(APPEND neon_recipe FLAGS -march=armv8.2-a+dotprod)
endif()

# Makes the target kernels_NAME, if the compiler has that instruction set. machine.cpp chooses among them at run time.
function(add_kernels name)
  cmake_parse_arguments(KERNELS "" "MSVC;NEWEST" "DEFINE;FLAGS" ${${name}_recipe})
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
endfunction()

if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
else()
  string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)
endif()
if(processor MATCHES "^(x86_64|amd64)$")
  set(vector_sets avx2 avxvnni avx512 avx512vnni avx512bf16)
elseif(processor MATCHES "^(aarch64|arm64)$")
  set(vector_sets neon)
else()
  message(WARNING "There are no vector kernels for ${processor}, so only the slow portable ones are built")
endif()

if(UNSTALL_SETS STREQUAL "best")
  try_run(probe_status probe_compiled ${CMAKE_CURRENT_BINARY_DIR}/probe
    SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/csrc/print_sets.cpp ${CMAKE_CURRENT_SOURCE_DIR}/csrc/os.cpp
    COMPILE_OUTPUT_VARIABLE probe_log RUN_OUTPUT_VARIABLE runnable_sets)
  if(NOT probe_compiled OR NOT probe_status EQUAL 0)
    message(FATAL_ERROR "Could not ask this processor for its instruction sets. Name one in UNSTALL_SETS.\n${probe_log}")
  endif()
  foreach(name IN LISTS runnable_sets)
    add_kernels(${name})
    if(TARGET kernels_${name})
      break()
    endif()
  endforeach()
elseif(UNSTALL_SETS)
  foreach(name IN LISTS UNSTALL_SETS)
    if(NOT name IN_LIST vector_sets AND NOT name STREQUAL "portable")
      message(FATAL_ERROR "UNSTALL_SETS has ${name}. On ${processor} choose from: ${vector_sets}")
    endif()
    add_kernels(${name})
  endforeach()
else()
  foreach(name IN LISTS vector_sets)
    add_kernels(${name})
  endforeach()
endif()
if(UNSTALL_PORTABLE AND NOT TARGET kernels_portable)
  add_kernels(portable)
endif()

# It comes after the kernels so that Ninja starts those first: each takes longer than all of this.
add_library(unstall_core STATIC
  csrc/attention_tasks.cpp csrc/executor.cpp csrc/machine.cpp csrc/op_reader.cpp csrc/os.cpp csrc/pool.cpp
  csrc/executor_experts.cpp csrc/executor_latent.cpp csrc/executor_recurrent.cpp csrc/executor_sparse.cpp
  csrc/lossless.cpp csrc/program.cpp csrc/routing.cpp csrc/sampler.cpp csrc/shares.cpp csrc/step.cpp)
target_include_directories(unstall_core PUBLIC csrc)
target_link_libraries(unstall_core PUBLIC unstall_flags Threads::Threads)
foreach(name IN LISTS vector_sets ITEMS portable)
  if(TARGET kernels_${name})
    target_sources(unstall_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
    target_compile_definitions(unstall_core PRIVATE UNSTALL_HAS_${name})
  endif()
endforeach()

if(UNSTALL_MODULE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  if(NOT SKBUILD)
    execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  if(TARGET nanobind-static)  # its sources compile in half the time as one
    set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
  target_link_libraries(_native PRIVATE unstall_core)
  install(TARGETS _native LIBRARY DESTINATION unstall)
endif()
