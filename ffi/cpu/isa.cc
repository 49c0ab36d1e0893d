#include "isa.h"

#include <algorithm>

namespace mx {

// Each is defined by compiling kernels/table.cc once more.
extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512;

Isa BestIsa() {
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

const Kernels& KernelsUpTo([[maybe_unused]] Isa cap) {
#if defined(__x86_64__)
  const Isa isa = std::min(cap, BestIsa());
  if (isa == Isa::kAvx512) return kernels_avx512;
  if (isa == Isa::kAvx2) return kernels_avx2;
#endif
  return kernels_baseline;
}

}  // namespace mx
