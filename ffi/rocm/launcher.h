// Loads code objects and launches their kernels through HIP's module API. Knows nothing of XLA.

#ifndef JAX_MX_FFI_ROCM_LAUNCHER_H_
#define JAX_MX_FFI_ROCM_LAUNCHER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jax_mx::rocm {

struct Kernel {
  std::string_view image;   // A linked code object.
  std::string_view digest;  // Identifies the image, so that a launch need not read it.
  std::string_view name;
  uint32_t workgroups;
  uint32_t threads;
};

// What went wrong, or nothing.
using Failure = std::optional<std::string>;

// Loads the image on the current device, unless it is there already. Both functions are safe to
// call from several threads.
Failure Preload(const Kernel& kernel);

// Queues `kernel` on `stream`, with one pointer argument per buffer. After `Preload` this only
// launches, so the stream may be capturing a graph. Otherwise it loads the image first.
Failure Launch(const Kernel& kernel, void* stream, std::vector<void*> buffers);

}  // namespace jax_mx::rocm

#endif  // JAX_MX_FFI_ROCM_LAUNCHER_H_
