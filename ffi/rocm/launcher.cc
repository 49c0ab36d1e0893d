#include "launcher.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <utility>

namespace jax_mx::rocm {
namespace {

constexpr int kInvalidImage = 200;
constexpr int kNoBinaryForGpu = 209;

// The part of hip_runtime_api.h in use. Handles are opaque, and a status of 0 is success.
struct Hip {
  int (*get_device)(int* device);
  int (*load)(void** module, const void* image);
  int (*unload)(void* module);
  int (*get_function)(void** function, void* module, const char* name);
  int (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                void** parameters, void** extra);
  const char* (*error_string)(int status);

  Failure Check(int status, const char* call) const {
    if (status == 0) return std::nullopt;
    const char* text = error_string(status);
    std::string message = std::string(call) + " failed with HIP error " + std::to_string(status) +
                          " (" + (text ? text : "unknown") + ")";
    if (status == kInvalidImage || status == kNoBinaryForGpu) {
      message += "; if JAX_MX_ROCM_ARCH is set, it must name this GPU";
    }
    return message;
  }
};

// A stream means something only to the copy of HIP that made it, which JAX's plugin has loaded.
// So this never loads another.
Failure FindHip(Hip& hip) {
  void* library = nullptr;
  for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"}) {
    if (!library) library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
  }
  if (!library) return "the HIP runtime (libamdhip64.so) is not loaded in this process";
  Failure failure;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
    if (!function) failure = std::string("the HIP runtime has no ") + name;
  };
  find(hip.get_device, "hipGetDevice");
  find(hip.load, "hipModuleLoadData");
  find(hip.unload, "hipModuleUnload");
  find(hip.get_function, "hipModuleGetFunction");
  find(hip.launch, "hipModuleLaunchKernel");
  find(hip.error_string, "hipGetErrorString");
  return failure;
}

// One image on one device. It has its own lock, so that a slow load delays no other kernel.
struct Module {
  std::mutex mutex;
  std::string image;  // HIP does not promise to copy it.
  void* function = nullptr;
};

// Modules are never unloaded: a launch may be in flight, and at exit HIP may be gone already.
struct State {
  std::mutex mutex;
  std::optional<Hip> hip;
  std::map<std::pair<int, std::string>, Module> modules;
};

Failure FindModule(const Kernel& kernel, Hip& hip, Module*& module) {
  static State& state = *new State;
  const std::lock_guard<std::mutex> lock(state.mutex);
  if (!state.hip) {
    if (Failure failure = FindHip(hip)) return failure;
    state.hip = hip;
  }
  hip = *state.hip;
  int device = 0;  // XLA makes the stream's device current before it calls a handler.
  if (Failure failure = hip.Check(hip.get_device(&device), "hipGetDevice")) return failure;
  module = &state.modules[{device, std::string(kernel.digest)}];
  return std::nullopt;
}

// A failure is not remembered, so the next call tries again.
Failure Load(const Hip& hip, const Kernel& kernel, Module& module, void*& function) {
  const std::lock_guard<std::mutex> lock(module.mutex);
  if (!module.function) {
    // HIP takes no length, and would read an ELF header from whatever it is given.
    if (kernel.image.size() < 64 || kernel.image.substr(0, 4) != "\177ELF") {
      return "its image is not a code object";
    }
    module.image = kernel.image;
    void* handle = nullptr;
    if (Failure failure = hip.Check(hip.load(&handle, module.image.data()), "hipModuleLoadData")) {
      return failure;
    }
    const int status = hip.get_function(&function, handle, std::string(kernel.name).c_str());
    if (Failure failure = hip.Check(status, "hipModuleGetFunction")) {
      hip.unload(handle);
      return failure;
    }
    module.function = function;
  }
  function = module.function;
  return std::nullopt;
}

Failure FindFunction(const Kernel& kernel, Hip& hip, void*& function) {
  Module* module = nullptr;
  if (Failure failure = FindModule(kernel, hip, module)) return failure;
  return Load(hip, kernel, *module, function);
}

}  // namespace

Failure Preload(const Kernel& kernel) {
  Hip hip{};
  void* function = nullptr;
  return FindFunction(kernel, hip, function);
}

Failure Launch(const Kernel& kernel, void* stream, std::vector<void*> buffers) {
  Hip hip{};
  void* function = nullptr;
  if (Failure failure = FindFunction(kernel, hip, function)) return failure;
  std::vector<void*> parameters;
  parameters.reserve(buffers.size());
  for (void*& buffer : buffers) parameters.push_back(&buffer);
  return hip.Check(hip.launch(function, kernel.workgroups, 1, 1, kernel.threads, 1, 1, 0, stream,
                              parameters.data(), nullptr),
                   "hipModuleLaunchKernel");
}

}  // namespace jax_mx::rocm
