// The conversion instructions.

#include "formats.h"

namespace model {
namespace {

// Of an f32 scale, only the exponent bits count.
double ScaleOperand(Call call, int i) { return E8m0(call.get<uint32_t>(i) >> 23 & 255); }

// Sources differ on whether gfx1250 divides by the whole f32. Where that matters, the scale is NaN,
// under which `Narrow` gives junk.
double UndisputedScale(Call call, int i) {
  const double scale = ScaleOperand(call, i);
  return call.get<float>(i) == scale ? scale : kNan;
}

void Narrow(const Format& f, Call call, int index, float x, double scale) {
  f.Put(call.result(), index, std::isnan(scale) ? kJunk : f.Nearest(x / scale));
}

// A pair form reads or writes the part of a register that an immediate picks.
int Pair(const Format& f, Call call, int i) {
  return 2 * (*call.operand(i) & (f.bits == 8 ? 1 : 3));
}

Intrinsic Lane(std::function<void(Call)> run) { return {std::move(run), nullptr}; }

Intrinsic Conversion(const std::string& name, const std::string& target, const Format& f,
                     const std::string& n) {
  if (f.bits == 8 && name == "cvt.pk." + n + ".f32") {
    return Lane([&f](Call c) {
      std::memcpy(c.result(), c.operand(2), 4);
      for (int j : {0, 1}) Narrow(f, c, Pair(f, c, 3) + j, c.get<float>(j), 1);
    });
  }
  if (f.bits == 8 && name == "cvt.pk.f32." + n) {
    return Lane([&f](Call c) {
      for (int j : {0, 1}) PutWide(c.result(), j, f.At(c.operand(0), Pair(f, c, 1) + j), false);
    });
  }
  if (target == "gfx950") {
    const bool is_bf16 = name.find(".bf16.") != std::string::npos;
    const std::string wide = is_bf16 ? "bf16." : "f32.";
    if (name == (f.bits == 6 ? "cvt.scalef32.pk32." : "cvt.scalef32.pk.") + wide + n) {
      return Lane([&f, is_bf16](Call c) {
        const int count = f.bits == 6 ? 32 : 2, first = f.bits == 6 ? 0 : Pair(f, c, 2);
        for (int j = 0; j < count; ++j) {
          PutWide(c.result(), j, f.At(c.operand(0), first + j) * ScaleOperand(c, 1), is_bf16);
        }
      });
    }
    if (f.bits != 6 && name == "cvt.scalef32.pk." + n + ".f32") {
      return Lane([&f](Call c) {
        std::memcpy(c.result(), c.operand(0), 4);
        for (int j : {0, 1})
          Narrow(f, c, Pair(f, c, 4) + j, c.get<float>(1 + j), ScaleOperand(c, 3));
      });
    }
    if (f.bits == 6 && name == "cvt.scalef32.2xpk16." + n + ".f32") {
      return Lane([&f](Call c) {
        for (int j = 0; j < 32; ++j)
          Narrow(f, c, j, c.get<float>(j % 2, j / 2), ScaleOperand(c, 2));
      });
    }
  }
  const int count = f.bits == 6 ? 16 : 8;
  const std::string pack = "pk" + std::to_string(count) + ".";
  if (target == "gfx1250" && name == "cvt.scalef32." + pack + n + ".f32") {
    return Lane([&f, count](Call c) {
      for (int j = 0; j < count; ++j) Narrow(f, c, j, c.get<float>(0, j), UndisputedScale(c, 1));
    });
  }
  if (target == "gfx1250" && name == "cvt.scale." + pack + "f32." + n) {
    return {nullptr, [&f, count](const std::vector<Call>& wave) {
              for (int l = 0; l < 32; ++l) {
                if (!wave[l].slots) continue;
                if (wave[l].get<int>(2) != 0) Fault("a scale selector that is not modelled");
                if (!wave[l % 16].slots) Fault("a scale read from an inactive lane");
                const double scale = E8m0(wave[l % 16].operand(1)[f.bits == 8 ? 0 : l / 16]);
                for (int j = 0; j < count; ++j) {
                  PutWide(wave[l].result(), j, f.At(wave[l].operand(0), j) * scale, false);
                }
              }
            }};
  }
  return {};
}

}  // namespace

Intrinsic FindConversion(const std::string& name, const std::string& target) {
  for (int i = 0; i < (target == "gfx942" ? 2 : 5); ++i) {
    Intrinsic found = Conversion(name, target, target == "gfx942" ? kFnuz[i] : kOcp[i], kNames[i]);
    if (found.per_lane || found.per_wave) return found;
  }
  return {};
}

// LLVM calls this to round to bf16, and older C runtimes lack it. The result is in the low bits.
extern "C" float __truncsfbf2(float x) {
  const uint32_t bits = ToBf16(x);
  std::memcpy(&x, &bits, 4);
  return x;
}

}  // namespace model
