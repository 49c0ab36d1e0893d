// The instructions that copy from global memory to LDS, and those on scalar registers.

#include "model.h"

namespace model {
namespace {

using Wave = std::vector<Call>;

template <typename T>
T Scalar(const Wave& wave, int operand) {
  for (Call call : wave) {
    if (!call.slots) Fault("a scalar operand in a wave with inactive lanes");
    if (call.get<T>(operand) != wave[0].get<T>(operand)) Fault("a scalar operand that varies");
  }
  return wave[0].get<T>(operand);
}

// A descriptor is modelled by its base alone, so an offset must be within what any would allow.
void BufferLoad(const Wave& wave) {
  const uint64_t base = Scalar<uint64_t>(wave, 0), lds = Scalar<uint64_t>(wave, 1);
  const uint32_t size = Scalar<uint32_t>(wave, 2), shared = Scalar<uint32_t>(wave, 4);
  if (size != 16 || Scalar<uint32_t>(wave, 5)) Fault("a form of copy that is not modelled");
  for (int lane = 0; lane < 64; ++lane) {
    const uint64_t offset = uint64_t{shared} + wave[lane].get<uint32_t>(3);
    if (offset + size > 1u << 31) Fault("an offset past the end of a descriptor");
    StartCopy(lane, base + offset, lds + lane * size, size);
  }
}

}  // namespace

Intrinsic FindCopy(const std::string& name, const std::string& target) {
  const auto is = [&](const std::string& prefix) { return name.rfind(prefix, 0) == 0; };
  if (is("readfirstlane.i32")) {
    return {nullptr, [](const Wave& wave) {
              const uint32_t value = Scalar<uint32_t>(wave, 0);
              for (Call call : wave) std::memcpy(call.result(), &value, 4);
            }};
  }
  if (target == "gfx942") return {};
  if (name == "asyncmark") return {[](Call) { MarkCopies(); }, nullptr};
  if (name == "wait.asyncmark") return {[](Call c) { AwaitCopies(c.get<uint16_t>(0)); }, nullptr};
  if (target == "gfx950" && is("make.buffer.rsrc")) {
    return {[](Call c) { std::memcpy(c.result(), c.operand(0), 8); }, nullptr};
  }
  if (target == "gfx950" && is("raw.ptr.buffer.load.async.lds")) return {nullptr, BufferLoad};
  if (target == "gfx1250" && is("global.load.async.to.lds.b128")) {
    return {nullptr, [](const Wave& wave) {
              if (Scalar<uint32_t>(wave, 2)) Fault("a form of copy that is not modelled");
              for (int lane = 0; lane < 32; ++lane) {
                StartCopy(lane, wave[lane].get<uint64_t>(0), wave[lane].get<uint64_t>(1), 16);
              }
            }};
  }
  return {};
}

}  // namespace model
