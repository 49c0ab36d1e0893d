# The kernels, compiled once per instruction set. They need nothing of XLA.
set(kernel_sources
    cast dense dequantize few_rows_across few_rows_along gemm largest matmul nibble_gemm product
    quantize quantize_columns reader table tiling)
list(TRANSFORM kernel_sources REPLACE "(.+)" "kernels/\\1.cc")

# The test builds change these, to save time.
set(MX_OPTIMIZE -O2 -ftree-vectorize CACHE STRING "Optimization flags")
option(MX_HAS_AVX512 "On x86-64, compile the AVX-512 kernels" ON)

# Results must not depend on whether the compiler chooses to fuse a multiply and an add.
add_compile_options(${MX_OPTIMIZE} -ffp-contract=off -fno-math-errno -fno-strict-aliasing
                    -Wall -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # GCC 12 warns about its own AVX-512 header.
  add_compile_options(-Wno-maybe-uninitialized -Wno-uninitialized)
endif()
include_directories(.)

function(add_kernels isa lanes)
  add_library(mx_${isa} OBJECT ${kernel_sources})
  target_compile_definitions(mx_${isa} PRIVATE MX_ISA=${isa} MX_LANES=${lanes})
  target_compile_options(mx_${isa} PRIVATE ${ARGN})
  set(kernel_objects ${kernel_objects} $<TARGET_OBJECTS:mx_${isa}> PARENT_SCOPE)
endfunction()

# Of several copies of an inline function the linker keeps the first, which every caller must be
# able to run. So the order of objects, here and below, is from the least demanding upward.
add_library(mx_common OBJECT isa.cc parallel.cc)
set(kernel_objects $<TARGET_OBJECTS:mx_common>)
add_kernels(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=haswell)
  add_kernels(avx2 8 ${avx2_flags})
  if(MX_AVX512_MODEL_DIR)
    # For tests on a CPU without AVX-512: that folder's header supplies the intrinsics.
    add_kernels(avx512 16 ${avx2_flags} -DMX_MODEL_AVX512 -I${MX_AVX512_MODEL_DIR})
    target_compile_definitions(mx_common PRIVATE MX_MODEL_AVX512)
  elseif(MX_HAS_AVX512)
    add_kernels(avx512 16 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  else()
    target_compile_definitions(mx_common PRIVATE MX_WITHOUT_AVX512)
  endif()
endif()

find_package(Threads REQUIRED)

# A program that runs the kernels without XLA, for tests under an emulator or a sanitizer.
if(MX_DRIVER)
  add_executable(driver ${MX_DRIVER} ${kernel_objects})
  target_link_libraries(driver PRIVATE Threads::Threads)
  return()
endif()

add_library(mx_handlers OBJECT arguments.cc handlers.cc)
target_include_directories(mx_handlers SYSTEM PRIVATE ${XLA_INCLUDE_DIR})

add_library(jax_mx_cpu MODULE $<TARGET_OBJECTS:mx_handlers> ${kernel_objects})
target_link_libraries(jax_mx_cpu PRIVATE Threads::Threads)
set_target_properties(jax_mx_cpu PROPERTIES PREFIX "" SUFFIX ".so" LINKER_LANGUAGE CXX)
install(TARGETS jax_mx_cpu LIBRARY DESTINATION jax_mx/_native)
