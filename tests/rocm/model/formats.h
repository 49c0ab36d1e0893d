// The number formats of the instructions, written from AMD's tables.
//
// Where the public descriptions are silent or disagree, an instruction of the model returns junk. A
// kernel that passes therefore does not depend on the answer.

#ifndef JAX_MX_TESTS_ROCM_MODEL_FORMATS_H_
#define JAX_MX_TESTS_ROCM_MODEL_FORMATS_H_

#include <algorithm>
#include <cmath>
#include <limits>

#include "model.h"

namespace model {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr uint32_t kJunk = 0x15;

enum class Top { kNumbers, kOneNan, kIeee, kFnuz };

struct Format {
  int bits;
  Top top;
  std::vector<double> values;  // Of each code.
  std::vector<double> grid;    // The finite magnitudes, and the one that would come next.

  Format(int exponent_bits, int mantissa_bits, int bias, Top top)
      : bits(1 + exponent_bits + mantissa_bits), top(top) {
    const int half = 1 << (bits - 1), one = 1 << mantissa_bits;
    const int finite = half - (top == Top::kOneNan ? 1 : top == Top::kIeee ? one : 0);
    for (int code = 0; code <= finite; ++code) {
      const int e = code / one, m = code % one;
      grid.push_back(std::ldexp(e ? one + m : m, std::max(e, 1) - bias - mantissa_bits));
    }
    for (int code = 0; code < 2 * half; ++code) {
      const int size = code % half;
      double value = size < finite ? grid[size] : kNan;
      if (top == Top::kIeee && size == finite) value = INFINITY;
      values.push_back(top == Top::kFnuz && code == half ? kNan : code < half ? value : -value);
    }
  }

  double At(const uint8_t* string, int index) const {
    const int bit = index * bits;
    const int two = string[bit / 8] | (bit % 8 + bits > 8 ? string[bit / 8 + 1] << 8 : 0);
    return values[two >> bit % 8 & ((1 << bits) - 1)];
  }

  uint32_t Nearest(double x) const {
    const uint32_t half = 1 << (bits - 1), overflow = grid.size() - 1;
    if (std::isnan(x)) return top == Top::kNumbers ? kJunk : top == Top::kFnuz ? half : half - 1;
    const double size = std::min(std::fabs(x), grid.back());
    uint32_t code = std::lower_bound(grid.begin(), grid.end(), size) - grid.begin();
    if (code > 0) {
      const double down = size - grid[code - 1], up = grid[code] - size;
      if (down < up || (down == up && code % 2)) --code;
    }
    if (code == overflow) {
      if (bits == 4) --code;  // Only fp4 is known to saturate. E4M3 is known to give NaN.
      if (bits == 6 || top == Top::kIeee) return kJunk;
    }
    return code | (std::signbit(x) && (code || top != Top::kFnuz) ? half : 0);
  }

  void Put(uint8_t* string, int index, uint32_t code) const {
    for (int i = 0; i < bits; ++i) {
      const int bit = index * bits + i;
      string[bit / 8] = (string[bit / 8] & ~(1 << bit % 8)) | (code >> i & 1) << bit % 8;
    }
  }
};

// In the order of the matrix instructions' format codes.
inline const Format kOcp[] = {{4, 3, 7, Top::kOneNan},
                              {5, 2, 15, Top::kIeee},
                              {2, 3, 1, Top::kNumbers},
                              {3, 2, 3, Top::kNumbers},
                              {2, 1, 1, Top::kNumbers}};
inline const Format kFnuz[] = {{4, 3, 8, Top::kFnuz}, {5, 2, 16, Top::kFnuz}};
inline const std::string kNames[] = {"fp8", "bf8", "fp6", "bf6", "fp4"};

inline uint16_t ToBf16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return std::isnan(x) ? 0xFFC1 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline double Bf16At(const uint8_t* string, int index) {
  const uint32_t bits = (string[2 * index] | uint32_t{string[2 * index + 1]} << 8) << 16;
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

// No source gives the bits of a widened NaN, so it has a sign and a payload here.
inline void PutWide(uint8_t* string, int index, double value, bool is_bf16) {
  const float x = std::isnan(value) ? -std::nanf("21") : static_cast<float>(value);
  const uint16_t half = ToBf16(x);
  is_bf16 ? std::memcpy(string + 2 * index, &half, 2) : std::memcpy(string + 4 * index, &x, 4);
}

inline double E8m0(int byte) { return byte == 255 ? kNan : std::ldexp(1.0, byte - 127); }

}  // namespace model

#endif  // JAX_MX_TESTS_ROCM_MODEL_FORMATS_H_
