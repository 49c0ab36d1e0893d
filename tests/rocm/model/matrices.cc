// The matrix instructions, written from AMD's tables of lane layouts.

#include "formats.h"

namespace model {
namespace {

using Wave = std::vector<Call>;
// The value in row `i` (or column, for B) and position `k` of an operand.
using Matrix = std::function<double(int i, int k)>;
using Operands = std::function<std::pair<Matrix, Matrix>(const Wave&)>;

// D = A * B + C. A lane has column `l % 16`: rows 4g to 4g + 3 in a wave of 64, 8g to 8g + 7 in a
// wave of 32, and then the same of the next 16 rows.
Intrinsic Product(int rows, int depth, int c_operand, Operands operands) {
  return {nullptr, [=](const Wave& wave) {
            for (Call call : wave) {
              if (!call.slots) Fault("a matrix instruction with inactive lanes");
            }
            const auto [a, b] = operands(wave);
            double left[32][128], right[16][128];
            for (int k = 0; k < depth; ++k) {
              for (int i = 0; i < rows; ++i) left[i][k] = a(i, k);
              for (int i = 0; i < 16; ++i) right[i][k] = b(i, k);
            }
            const int held = wave.size() == 64 ? 4 : 8;
            for (int m = 0; m < rows; ++m) {
              for (int n = 0; n < 16; ++n) {
                const Call lane = wave[n + 16 * (m % 16 / held)];
                const int r = m / 16 * held + m % held;
                double sum = lane.get<float>(c_operand, r);
                for (int k = 0; k < depth; ++k) sum += left[m][k] * right[n][k];
                PutWide(lane.result(), r, sum, false);
              }
            }
          }};
}

double MatrixScale(int byte, int format) {
  if (format != 0 && format != 2) Fault("a scale format that is not modelled");
  const double scale = format == 0 ? E8m0(byte) : kOcp[0].values[byte];
  return std::isnan(scale) ? kJunk : scale;
}

// 8-bit: k = 16g + (0..15), then 64 + 16g + (0..15). Narrower: k = 32g + j. Whatever the format,
// lane (i, g) supplies the scale of k = 32g to 32g + 31.
Matrix ScaledMfma(const Wave& wave, int data, int format, int byte, int scales) {
  const Format& f = kOcp[wave[0].get<int>(format)];
  return [=, &f, &wave](int i, int k) {
    const int g = f.bits == 8 ? k % 64 / 16 : k / 32,
              j = f.bits == 8 ? k / 64 * 16 + k % 16 : k % 32;
    const int scale = wave[i + 16 * (k / 32)].operand(scales)[wave[0].get<int>(byte)];
    return f.At(wave[i + 16 * g].operand(data), j) * MatrixScale(scale, 0);
  };
}

// 8-bit: k = 32t + 16g + (0..15). Narrower: k = 64t + 32g + (0..31). Lane i has all the scales of
// row i. Operands `scales` onward are the lane selector, the scale format and the scales.
Matrix ScaledWmma(const Wave& wave, const Format& f, int data, int scales, int block) {
  return [=, &f, &wave](int i, int k) {
    const int g = f.bits == 8 ? k % 32 / 16 : k % 64 / 32;
    const int j = f.bits == 8 ? k / 32 * 16 + k % 16 : k / 64 * 32 + k % 32;
    const int scale = wave.at(i + 16 * wave[0].get<int>(scales)).operand(scales + 2)[k / block];
    return f.At(wave[i % 16 + 16 * g].operand(data), i / 16 * 64 + j) *
           MatrixScale(scale, wave[0].get<int>(scales + 1));
  };
}

void CheckLegal(const Format& a, int a_scale, const Format& b, int b_scale) {
  if ((a_scale && a.bits != 4) || (b_scale && b.bits != 4) ||
      (a.bits == 4 && b.bits == 4 && a_scale != b_scale)) {
    Fault("an illegal combination of formats and scales");
  }
}

// Without scales, a lane holds `held` elements: k = held * g + j.
Intrinsic Unscaled(int depth, int held, int c_operand, const Format* a, const Format* b) {
  return Product(16, depth, c_operand, [=](const Wave& wave) {
    const auto matrix = [&wave, held](int data, const Format* f) -> Matrix {
      return [=, &wave](int i, int k) {
        const uint8_t* string = wave[i + 16 * (k / held)].operand(data);
        return f ? f->At(string, k % held) : Bf16At(string, k % held);
      };
    };
    return std::pair{matrix(0, a), matrix(1, b)};
  });
}

}  // namespace

Intrinsic FindMatrix(const std::string& name, const std::string& target) {
  const auto is = [&](const char* on, const std::string& prefix) {
    return target == on && name.rfind(prefix, 0) == 0;
  };
  for (int i : {0, 1, 2, 3}) {
    if (is("gfx942", "mfma.f32.16x16x32." + kNames[i / 2] + "." + kNames[i % 2])) {
      return Unscaled(32, 8, 2, &kFnuz[i / 2], &kFnuz[i % 2]);
    }
  }
  if (is("gfx942", "mfma.f32.16x16x16bf16.1k")) return Unscaled(16, 4, 2, nullptr, nullptr);
  if (is("gfx950", "mfma.f32.16x16x32.bf16")) return Unscaled(32, 8, 2, nullptr, nullptr);
  if (is("gfx1250", "wmma.f32.16x16x32.bf16")) return Unscaled(32, 16, 3, nullptr, nullptr);
  if (is("gfx950", "mfma.scale.f32.16x16x128.f8f6f4")) {
    return Product(16, 128, 2, [](const Wave& w) {
      return std::pair{ScaledMfma(w, 0, 3, 5, 6), ScaledMfma(w, 1, 4, 7, 8)};
    });
  }
  for (int block : {32, 16}) {
    const std::string family = block == 32 ? "wmma.scale.f32." : "wmma.scale16.f32.";
    if (is("gfx1250", family + "16x16x128.f8f6f4")) {
      return Product(16, 128, 5, [block](const Wave& w) {
        const Format &a = kOcp[w[0].get<int>(0)], &b = kOcp[w[0].get<int>(2)];
        CheckLegal(a, w[0].get<int>(7), b, w[0].get<int>(10));
        return std::pair{ScaledWmma(w, a, 1, 6, block), ScaledWmma(w, b, 3, 9, block)};
      });
    }
    if (is("gfx1250", family + "32x16x128.f4")) {
      return Product(32, 128, 3, [block](const Wave& w) {
        CheckLegal(kOcp[4], w[0].get<int>(5), kOcp[4], w[0].get<int>(8));
        return std::pair{ScaledWmma(w, kOcp[4], 0, 4, block), ScaledWmma(w, kOcp[4], 1, 7, block)};
      });
    }
  }
  return {};
}

}  // namespace model
