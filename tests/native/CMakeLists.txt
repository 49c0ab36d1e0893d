cmake_minimum_required(VERSION 3.18)
project(jax_mx_driver LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(MX_DRIVER ${CMAKE_CURRENT_SOURCE_DIR}/driver.cc)
include_directories(.)
add_subdirectory(../../ffi/cpu kernels)
