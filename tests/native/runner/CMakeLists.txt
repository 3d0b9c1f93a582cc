cmake_minimum_required(VERSION 3.18...3.31)
project(runner LANGUAGES CXX)

option(UNSTALL_STAND_INS "Build the x86 kernels on plain code in place of the instructions that AVX2 lacks" OFF)
set(CMAKE_CXX_STANDARD 17)
set(UNSTALL_MODULE OFF)
set(UNSTALL_WERROR ON)
add_subdirectory(../../.. unstall)

if(UNSTALL_STAND_INS)
  target_compile_definitions(unstall_core PRIVATE UNSTALL_EMULATED)
  foreach(name IN LISTS UNSTALL_SETS)
    set_target_properties(kernels_${name} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
    target_include_directories(kernels_${name} SYSTEM PRIVATE stand_ins)
  endforeach()
endif()

add_executable(runner runner.cpp)
target_link_libraries(runner PRIVATE unstall_core)
