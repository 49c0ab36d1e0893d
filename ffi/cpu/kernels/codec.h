// Vectors of f32 to and from the codes of any element of at most 16 bits.
#pragma once

#include <type_traits>

#include "problems.h"
#include "simd/simd.h"

namespace mx::MX_ISA {

MX_INLINE UB NarrowQuad(const I* codes) {
  return NarrowUnsigned(Narrow(codes[0], codes[1]), Narrow(codes[2], codes[3]));
}

class Encoder {
 public:
  // Without `saturate`, overflow gives the code after the largest: infinity, or else NaN.
  explicit Encoder(const Element& e, bool saturate = true, bool keep_inf = false)
      : element_(e),
        shift_(23 - e.mantissa_bits),
        min_normal_((128 - e.bias) << 23),
        limit_code_(e.max_code() + (e.has_nan() && !saturate)),
        limit_(BitsOf(e.value(limit_code_))),
        infinite_(e.max_code() + (e.has_nan() && (keep_inf || !saturate))),
        nan_(e.nan_code()) {}

  // The nearest value to a magnitude.
  MX_INLINE F Round(I magnitude) const {
    const I y = Min(magnitude, Splat(limit_));
    return (F(y) + Magic(y)) - Magic(y);
  }

  // The magnitude code of that value, ties to even.
  MX_INLINE I Nearest(I magnitude) const {
    const I y = Min(magnitude, Splat(limit_));
    return I(F(y) + Magic(y)) & 0xffff;
  }

  // The magnitude code of one of its two neighbours, chosen by `random`.
  MX_INLINE I Stochastic(I magnitude, U random) const {
    const I y = Min(magnitude, Splat(limit_));
    return RandomSteps(y, random) + ((Binade(y) - min_normal_) >> shift_);
  }

  // The value of that code.
  MX_INLINE F RoundStochastically(I magnitude, U random) const {
    const I y = Min(magnitude, Splat(limit_));
    const F step = F(Binade(y) - (element_.mantissa_bits << 23));
    return __builtin_convertvector(RandomSteps(y, random), F) * step;
  }

  // A rounded magnitude with the sign of `x`, unless it is a zero that the element has just one of.
  MX_INLINE F WithSign(F rounded, F x) const {
    const bool one_zero =
        element_.encoding == Encoding::kInteger || element_.encoding == Encoding::kFnuz;
    return F(I(rounded) | (I(x) & ~kMagnitudeMask)) + (one_zero ? 0.0f : -0.0f);
  }

  // A magnitude code with its sign. `negative` has all bits set or none, in lanes of any width.
  template <class V>
  MX_INLINE V Signed(V code, V negative) const {
    using Lane = std::remove_reference_t<decltype(code[0])>;
    const Lane sign_bit = element_.sign_bit(), mask = 2 * element_.sign_bit() - 1;
    if (element_.encoding == Encoding::kInteger) return ((code ^ negative) - negative) & mask;
    if (element_.encoding == Encoding::kFnuz) negative &= V(code != 0);
    return code | (negative & sign_bit);
  }

  // The signed codes of a quad of values, as NarrowUnsigned orders them. The element has at most 8
  // bits. An infinity counts as overflow, and the code of a NaN is unspecified.
  MX_INLINE UB NearestQuad(const F* x) const {
    // As in Magic, the sum's low half counts steps. Its high half is the exponent, times 2^7, so
    // one dot product makes the code, shifted and offset. Overflow needs no test: it saturates.
    const int spare = 7 - element_.mantissa_bits;
    I shifted[4];
    MX_UNROLL for (int i = 0; i < 4; ++i) {
      const I y = Magnitude(x[i]);
      const F sum = Fma(F(Binade(y)), F(Splat((127 + shift_) << 23)), F(y));
      shifted[i] = DotHalves(I(sum), Splat(0x10000 + (1 << spare)));
    }
    const uint16_t offset = (min_normal_ >> 16) + (shift_ << 7);
    const UB codes = NarrowUnsigned(H(UH(Narrow(shifted[0], shifted[1])) - offset) >> spare,
                                    H(UH(Narrow(shifted[2], shifted[3])) - offset) >> spare);
    return SignedQuad(Min(codes, UB{} + static_cast<uint8_t>(limit_code_)), x);
  }

  MX_INLINE UB StochasticQuad(const F* x, const void* random) const {
    I codes[4];
    MX_UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] =
          Stochastic(Magnitude(x[i]), Load<U>(static_cast<const uint32_t*>(random) + i * kLanes));
    }
    return SignedQuad(NarrowQuad(codes), x);
  }

  // Replaces the signed code where `x` is not finite. Of the NaNs, only fp8's keep their sign.
  MX_INLINE I NonFinite(F x, I code) const {
    const I sign = (I(x) >> 31) & element_.sign_bit();
    code = Magnitude(x) == kExponentMask ? sign | infinite_ : code;
    return Magnitude(x) > kExponentMask ? (sign & (element_.bits == 8 ? -1 : 0)) | nan_ : code;
  }

 private:
  MX_INLINE UB SignedQuad(UB codes, const F* x) const {
    return Signed(codes, UB(Narrow(Narrow(I(x[0]), I(x[1])), Narrow(I(x[2]), I(x[3]))) < 0));
  }

  // The power of two at or below y; subnormal elements share the spacing of the lowest binade.
  MX_INLINE I Binade(I y) const { return Max(y & kExponentMask, Splat(min_normal_)); }

  // y in whole steps of its binade: up if the top 24 bits of `random`, added to the fraction,
  // carry.
  MX_INLINE I RandomSteps(I y, U random) const {
    // 2^24 over the step, which is 2^-mantissa_bits of the binade. Negating a biased exponent
    // is subtracting it from 254.
    const F per_step = F((uint32_t(254 + 24 + element_.mantissa_bits) << 23) - U(Binade(y)));
    return I((U(__builtin_convertvector(F(y) * per_step, I)) + (random >> 8)) >> 24);
  }

  // A float whose last place is one step of y's binade, so that adding y rounds y to whole steps.
  // Its low bits start at the binade's code less the implicit one, so the sum's are the code.
  // They are even, which keeps ties going to even.
  MX_INLINE F Magic(I y) const {
    const I binade = Binade(y);
    return F(binade + (binade >> shift_) + ((shift_ << 23) - (min_normal_ >> shift_)));
  }

  Element element_;
  int32_t shift_, min_normal_, limit_code_, limit_, infinite_, nan_;
};

// The values of float codes, one per lane. The bias must be below 127.
MX_INLINE F DecodeFloats(I codes, const Element& e) {
  const I magnitude = codes & (e.sign_bit() - 1);
  const F normal = F((magnitude << (23 - e.mantissa_bits)) + ((127 - e.bias) << 23));
  // Read as normal, a subnormal code is (min_normal + value) / 2. For a normal code, undoing that
  // gives at least the value, so the smaller of the two is always right.
  I bits = I(Min(normal, normal + normal - F(Splat((128 - e.bias) << 23))));
  if (e.encoding == Encoding::kFnuz) {
    bits = codes == e.sign_bit() ? Splat(kQuietNan) : bits;
  } else if (e.has_nan()) {
    bits = magnitude > e.max_code() ? Splat(kQuietNan) : bits;
    if (e.encoding == Encoding::kIeee) {
      bits = magnitude == e.max_code() + 1 ? Splat(kExponentMask) : bits;
    }
  }
  return F(U(bits) | U(codes ^ magnitude) << (32 - e.bits));
}

// E8M0 and f32 share a bias, so a code is already the exponent field. Code 0 stands for 2^-127
// and 255 for NaN, and the top mantissa bit makes both.
MX_INLINE F DecodeE8M0(I codes) {
  return F(codes << 23 | (((codes == 0) | (codes == 255)) & 0x400000));
}

// Calls `body` with the one of the constants that equals `value`.
template <int... kChoices, class Body>
void WithConstant(int value, Body body) {
  ((value == kChoices ? body(std::integral_constant<int, kChoices>()) : void()), ...);
}

// The largest of 32, 16 and 8 that divides a block. Scales are expanded to one per granule, so
// that inner loops need not know the block size.
inline int Granule(const Format& format) {
  return format.block_size % 32 == 0 ? 32 : format.block_size % 16 == 0 ? 16 : 8;
}

// The factors of vector `i` of a chunk, given one per granule.
template <int kGranule>
MX_INLINE F GranuleFactor(const float* factors, int i) {
#if MX_LANES > 8
  if constexpr (kGranule < kLanes) return RepeatLanes<kGranule>(factors + i * kLanes / kGranule);
#endif
  return Splat(factors[i * kLanes / kGranule]);
}

}  // namespace mx::MX_ISA
