// From the largest magnitudes of a vector of blocks to their scales.
#pragma once

#include <limits>

#include "kernels/codec.h"

namespace mx::MX_ISA {

// Elements are multiplied by a block's factor under E8M0 scales, which is exact, and else divided.
inline bool Divides(ScaleType type) { return type != ScaleType::kE8M0; }
MX_INLINE F ApplyFactor(F x, F factor, bool divide) { return divide ? x / factor : x * factor; }

class ScaleChooser {
 public:
  ScaleChooser(const Format& format, const Element& source, ScaleRule rule, bool stochastic)
      : type_(format.scale),
        max_(format.element.max()),
        emax_(std::ilogb(max_)),
        limit_(Limit(format, source)),
        bump_(Bump(format.element, rule)),
        candidates_(rule != ScaleRule::kMse     ? 1
                    : type_ == ScaleType::kE8M0 ? 3
                                                : 4),
        round_up_(stochastic),
        e4m3_(kE4M3) {}

  // The number of scales to try for each block. The first is preferred.
  int candidates() const { return candidates_; }

  // The stored scale: a code, or the bits of an f32. `largest` holds magnitude bits.
  MX_INLINE I Scale(I largest, F tensor_scale, int candidate) const {
    const I finite = largest < kExponentMask;
    const int step = candidate == 1 ? -1 : candidate == 2;
    if (type_ == ScaleType::kE8M0) {
      // Doubling a subnormal puts 2^-127 where a normal number has its implicit one.
      const I bits = Min(largest, Splat(kExponentMask));
      const I normal = bits < 0x800000 ? I((U(bits) << 1) - 0x800000) : bits;
      const I code = Max(((normal + bump_) >> 23) - emax_, I{}) + step;
      return finite ? Min(Max(code, I{}), Splat(limit_)) : Splat(255);
    }
    if (type_ == ScaleType::kF32)
      return finite ? Min(I(F(largest) / max_), Splat(limit_)) : Splat(kQuietNan);
    const float top = candidate == 3 ? std::ldexp(1.0f, emax_) : max_;
    const I wanted = Magnitude(F(largest) / top / tensor_scale);
    I code = e4m3_.Nearest(wanted);
    if (round_up_) code -= I(e4m3_.Round(wanted)) < Min(wanted, Splat(BitsOf(448.0f)));
    code = Min(Max(Max(code, Splat(1)) + step, Splat(1)), Splat(kE4M3.max_code()));
    return finite ? code : Splat(kE4M3.nan_code());
  }

  MX_INLINE F Value(I scale) const {
    if (type_ == ScaleType::kE8M0) return DecodeE8M0(scale);
    return type_ == ScaleType::kF32 ? F(scale) : DecodeFloats(scale, kE4M3);
  }

  MX_INLINE F Factor(I scale, F tensor_scale) const {
    if (!Divides(type_)) return DecodeE8M0(Max(254 - scale, I{}));
    const F divisor = type_ == ScaleType::kF32 ? F(scale) : Value(scale) * tensor_scale;
    return Magnitude(divisor) == 0 ? Splat(1.0f) : divisor;
  }

  // What an error of one, in units of `scale`, counts for against the preferred scale's errors.
  MX_INLINE F Weight(I scale, I preferred) const {
    return Divides(type_) ? DecodeFloats(scale, kE4M3) : F((scale - preferred + 127) << 23);
  }

 private:
  // The largest stored E8M0 or f32 scale under which every element is finite in `source`.
  static int32_t Limit(const Format& format, const Element& source) {
    const float top = format.element.max();
    if (format.scale == ScaleType::kE8M0) return 127 + source.bias - std::ilogb(top);
    const float factor = std::numeric_limits<float>::max() / top;
    return BitsOf(factor) - std::isinf(factor * top);
  }

  // Added to a float's bits, this carries into the exponent where the rule steps up.
  static int32_t Bump(const Element& e, ScaleRule rule) {
    constexpr int32_t kMantissa = 0x7fffff;
    if (rule == ScaleRule::kCeil) return kMantissa;
    if (rule == ScaleRule::kRceil) return kMantissa - (BitsOf(e.max()) & kMantissa);
    return rule == ScaleRule::kEven ? 1 << (22 - e.mantissa_bits) : 0;
  }

  ScaleType type_;
  float max_;
  int32_t emax_, limit_, bump_, candidates_;
  bool round_up_;
  Encoder e4m3_;
};

}  // namespace mx::MX_ISA
