// A stand-in for libamdhip64 that runs kernels on the model, and the glue that lets XLA's CPU
// runtime call the real ROCm handler.

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "model.h"
#include "xla/ffi/api/c_api.h"

namespace {

struct Image {
  std::string bytes, name;
  model::Kernel kernel;
};

// A module, and also its one function.
struct Module {
  const Image* image;
  const void* source;
  int device;
};

std::mutex mutex;
std::deque<Image> images;
std::deque<Module> modules;
std::map<std::string, int> counts, failures;
std::string last_fault;
int load_milliseconds;
bool initializes = true;
XLA_FFI_Handler_Traits traits;
XLA_FFI_Handler* real_handler;
char streams[64];  // The stream of a device is the address of its element.

// What XLA's GPU runtime would have set up for this call.
thread_local int device;
thread_local bool capturing;
thread_local std::vector<model::Memory> allocations;

// Counts a call, and returns the status that a test asked it to fail with.
int Enter(const std::string& function) {
  const std::lock_guard<std::mutex> lock(mutex);
  ++counts[function];
  ++counts[function + "@" + std::to_string(device)];
  return std::exchange(failures[function], 0);
}

// An ELF file ends with its section headers.
size_t ElfSize(const char* header) {
  uint64_t offset;
  uint16_t count;
  std::memcpy(&offset, header + 40, 8);
  std::memcpy(&count, header + 60, 2);
  return offset + 64 * count;
}

uint64_t ElementBytes(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_F32:
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
      return 4;
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
      return 2;
    default:
      return 1;
  }
}

void Allocate(void* argument, bool is_result) {
  const auto* buffer = static_cast<XLA_FFI_Buffer*>(argument);
  uint64_t size = ElementBytes(buffer->dtype);
  for (int64_t i = 0; i < buffer->rank; ++i) size *= buffer->dims[i];
  if (is_result) std::memset(buffer->data, 0x5A, size);  // So that a missing store shows.
  allocations.push_back({static_cast<uint8_t*>(buffer->data), size, is_result});
}

}  // namespace

extern "C" {

int hipGetDevice(int* out) {
  *out = device;
  return Enter("hipGetDevice");
}

int hipModuleLoadData(void** out, const void* source) {
  if (int status = Enter("hipModuleLoadData")) return status;
  if (capturing) return 900;  // hipErrorStreamCaptureUnsupported
  std::this_thread::sleep_for(std::chrono::milliseconds(load_milliseconds));
  const std::lock_guard<std::mutex> lock(mutex);
  const auto* start = static_cast<const char*>(source);
  const std::string bytes(start, ElfSize(start));
  for (const Image& image : images) {
    if (image.bytes.compare(0, bytes.size(), bytes) != 0) continue;
    *out = &modules.emplace_back(Module{&image, source, device});
    return 0;
  }
  return 200;
}

int hipModuleUnload(void*) { return Enter("hipModuleUnload"); }

int hipModuleGetFunction(void** out, void* module, const char* name) {
  if (int status = Enter("hipModuleGetFunction")) return status;
  *out = module;
  return static_cast<Module*>(module)->image->name == name ? 0 : 500;
}

int hipModuleLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned shared, void* stream,
                          void** parameters, void** extra) {
  if (int status = Enter("hipModuleLaunchKernel")) return status;
  const Module& module = *static_cast<Module*>(function);
  const model::Kernel& kernel = module.image->kernel;
  if (module.device != device || stream != &streams[device]) return 400;
  if (std::memcmp(module.source, module.image->bytes.data(), 64) != 0) return 200;
  if (gy * gz * by * bz != 1 || static_cast<int>(bx) != kernel.threads || shared || extra) return 9;
  for (size_t i = 0; i < allocations.size(); ++i) {
    if (*static_cast<void**>(parameters[i]) != allocations[i].data) return 1;
  }
  const std::string fault = model::Run(kernel, allocations, 0, gx);
  if (fault.empty()) return 0;
  const std::lock_guard<std::mutex> lock(mutex);
  last_fault = fault;
  return 700;
}

const char* hipGetErrorString(int status) {
  return status == 700 ? last_fault.c_str() : status == 2 ? "out of memory" : "stand-in error";
}

// The CPU runtime has no streams. This supplies one, and runs the stages as the GPU runtime does
// when it records a graph: initialize, and then execute while the stream is capturing.
XLA_FFI_Error* standin_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) {  // XLA is asking for metadata.
    XLA_FFI_Error* error = real_handler(frame);
    traits =
        reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->traits;
    return error;
  }
  XLA_FFI_DeviceOrdinal_Get_Args ordinal{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                         frame->ctx, 0};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_DeviceOrdinal_Get(&ordinal)) return error;
  device = ordinal.device_ordinal;
  allocations.clear();
  for (int64_t i = 0; i < frame->args.size; ++i) Allocate(frame->args.args[i], false);
  for (int64_t i = 0; i < frame->rets.size; ++i) Allocate(frame->rets.rets[i], true);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &streams[device];
    return nullptr;
  };
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  capturing = false;
  if (initializes) {
    XLA_FFI_CallFrame first = with_stream;
    first.stage = XLA_FFI_ExecutionStage_INITIALIZE;
    if (XLA_FFI_Error* error = real_handler(&first)) return error;
    capturing = true;
  }
  return real_handler(&with_stream);
}

int standin_is_graph_compatible() {
  return traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}

void standin_use_initialize_stage(int value) { initializes = value; }

void standin_wrap(XLA_FFI_Handler* handler) { real_handler = handler; }

int standin_add(const char* image, int image_size, const char* name, void (*entry)(), int wave,
                int threads, const uint64_t* lds_sizes, int lds_count) {
  const std::lock_guard<std::mutex> lock(mutex);
  const model::Kernel kernel{entry, wave, threads, {lds_sizes, lds_sizes + lds_count}};
  images.push_back({std::string(image, image_size), name, kernel});
  return images.size() - 1;
}

// Runs some workgroups of an image that was added, without XLA.
const char* standin_run(int image, const model::Memory* buffers, int count, int first, int end) {
  last_fault = model::Run(images[image].kernel, {buffers, buffers + count}, first, end);
  return last_fault.c_str();
}

int standin_count(const char* function) {
  const std::lock_guard<std::mutex> lock(mutex);
  return counts[function];
}

void standin_fail_once(const char* function, int status) {
  const std::lock_guard<std::mutex> lock(mutex);
  failures[function] = status;
}

void standin_delay_loads(int milliseconds) { load_milliseconds = milliseconds; }

}  // extern "C"
