# The kernels, compiled once per instruction set. They need nothing of XLA.
set(kernel_sources
    cast dense dequantize few_rows_across few_rows_along gemm largest matmul nibble_gemm product
    quantize quantize_columns reader table tiling)
list(TRANSFORM kernel_sources REPLACE "(.+)" "kernels/\\1.cc")

set(MX_OPTIMIZE -O2 -ftree-vectorize CACHE STRING "Test builds lower this, to save time")

# Results must not depend on whether the compiler chooses to fuse a multiply and an add.
add_compile_options(${MX_OPTIMIZE} -ffp-contract=off -fno-math-errno -fno-strict-aliasing
                    -Wall -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # GCC 12 warns about its own AVX-512 header.
  add_compile_options(-Wno-maybe-uninitialized -Wno-uninitialized)
endif()
include_directories(.)

set(isas baseline)
set(baseline_flags -DMX_LANES=4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  set(x86_flags -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx2_flags -DMX_LANES=8 ${x86_flags})
  set(avx512_flags -DMX_LANES=16 ${x86_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # For tests on a CPU without AVX-512: a header of theirs supplies the intrinsics.
  set(avx512_model_flags -DMX_LANES=16 ${x86_flags} -DMX_MODEL_AVX512)
endif()

function(add_kernels isa)
  add_library(mx_${isa} OBJECT ${kernel_sources})
  target_compile_options(mx_${isa} PRIVATE -DMX_ISA=${isa} ${${isa}_flags})
endfunction()

find_package(Threads REQUIRED)

# A program that runs one instruction set's kernels without XLA, under an emulator or a sanitizer.
if(MX_DRIVER)
  add_kernels(${MX_DRIVER_ISA})
  add_executable(driver ${MX_DRIVER} parallel.cc $<TARGET_OBJECTS:mx_${MX_DRIVER_ISA}>)
  target_compile_definitions(driver PRIVATE MX_KERNELS=kernels_${MX_DRIVER_ISA})
  target_link_libraries(driver PRIVATE Threads::Threads)
  return()
endif()

# Of several copies of an inline function the linker keeps the first, which every caller must be
# able to run. So the order of objects is from the least demanding upward.
add_library(mx_common OBJECT isa.cc parallel.cc)
set(kernel_objects $<TARGET_OBJECTS:mx_common>)
foreach(isa IN LISTS isas)
  add_kernels(${isa})
  list(APPEND kernel_objects $<TARGET_OBJECTS:mx_${isa}>)
endforeach()

add_library(mx_handlers OBJECT arguments.cc handlers.cc)
target_include_directories(mx_handlers SYSTEM PRIVATE ${XLA_INCLUDE_DIR})

add_library(jax_mx_cpu MODULE $<TARGET_OBJECTS:mx_handlers> ${kernel_objects})
target_link_libraries(jax_mx_cpu PRIVATE Threads::Threads)
set_target_properties(jax_mx_cpu PROPERTIES PREFIX "" SUFFIX ".so" LINKER_LANGUAGE CXX)
install(TARGETS jax_mx_cpu LIBRARY DESTINATION jax_mx/_native)
