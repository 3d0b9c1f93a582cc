# A stand-in for llama.cpp, which `python -m benchmarks.gpu --toy` packs, builds and runs as it would the real one.
cmake_minimum_required(VERSION 3.18)
project(fake_llama NONE)
foreach(program llama-bench llama-batched-bench)
  add_custom_target(${program} ${CMAKE_COMMAND} -E copy ${CMAKE_SOURCE_DIR}/tools/bench.py bin/${program})
endforeach()
