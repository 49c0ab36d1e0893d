// The inner loops of few_rows_along.cc: two streamed rows against a few rows of floats.
#pragma once

#include <utility>

#include "kernels/chunk_decoders.h"
#include "kernels/mxfp4_table.h"

namespace mx::MX_ISA {

constexpr int kGroup = 4;          // The most resident rows that one pass serves.
constexpr int kStep = 8 * kLanes;  // The depth is padded to this: a vector of nibbles.
constexpr int64_t kPrefetchBytes = 2048;

// Two streamed rows are worked on together, so that they share the loads of x.
struct Pair {
  const uint8_t* data[2];
  const float* scales[2];
  const uint8_t* scale_codes[2];
};

// Writes sums[i][m] for streamed row i and each of kRows rows of x, which are `depth` apart.
using PairKernel = void (*)(const Pair&, const float* x, int64_t depth, const void* table_data,
                            float (*sums)[kGroup]);

// With many rows, the values of x that a pair could share do not fit in registers. Hiding the
// pointer makes the compiler load them again, which is cheaper than spilling them.
template <int kRows>
MX_INLINE void ForgetLoads(const float*& x) {
  if constexpr (kRows > 2) asm volatile("" : "+r"(x));
}

template <int kRows, int kChains>
MX_INLINE void SumChains(F (&total)[2][kRows][kChains], float (*sums)[kGroup]) {
  MX_UNROLL for (int i = 0; i < 2; ++i) {
    MX_UNROLL for (int m = 0; m < kRows; ++m) {
      MX_UNROLL for (int c = 1; c < kChains; ++c) total[i][m][0] += total[i][m][c];
      sums[i][m] = Sum(total[i][m][0]);
    }
  }
}

template <class Decoder, int kGranule, int kRows>
void ChunkKernel(const Pair& w, const float* x, int64_t depth, const void* table_data,
                 float (*sums)[kGroup]) {
  constexpr int kVectors = kGranule / kLanes, kChunkBytes = kChunk * Decoder::kBits / 8;
  F total[2][kRows][1] = {};
  for (int64_t c = 0; c < depth / kChunk; ++c, x += kChunk) {
    MX_UNROLL for (int i = 0; i < 2; ++i) {
      ForgetLoads<kRows>(x);
      Prefetch(w.data[i], c * kChunkBytes + kPrefetchBytes);
      F v[kChunkVectors];
      Decoder::Decode(static_cast<const float*>(table_data), w.data[i] + c * kChunkBytes, v);
      MX_UNROLL for (int g = 0; g < kChunkVectors; g += kVectors) {
        const F scale = GranuleFactor<kGranule>(w.scales[i] + c * (kChunk / kGranule), g);
        MX_UNROLL for (int m = 0; m < kRows; ++m) {
          const float* row = x + m * depth + g * kLanes;
          F sum = v[g] * Load<F>(row);
          MX_UNROLL for (int j = 1; j < kVectors; ++j) sum =
              Fma(v[g + j], Load<F>(row + j * kLanes), sum);
          total[i][m][0] = Fma(sum, scale, total[i][m][0]);
        }
      }
    }
  }
  SumChains(total, sums);
}

#ifdef MX_HAS_SHUFFLE
// Each 32-bit lane holds eight codes of one block, so nothing has to cross lanes if x is permuted
// to match. `table_data` is the NibbleTable.
template <int kGranule, int kRows>
void NibbleKernel(const Pair& w, const float* x, int64_t depth, const void* table_data,
                  float (*sums)[kGroup]) {
  const NibbleTable table = *static_cast<const NibbleTable*>(table_data);
  F total[2][kRows][1] = {};
  for (int64_t s = 0; s < depth / kStep; ++s, x += kStep) {
    MX_UNROLL for (int i = 0; i < 2; ++i) {
      ForgetLoads<kRows>(x);
      Prefetch(w.data[i], s * (kStep / 2) + kPrefetchBytes);
      const I packed = Load<I>(w.data[i] + s * (kStep / 2));
      // One row alone would wait on a single chain of additions, so it gets two.
      constexpr int kChains = kRows == 1 ? 2 : 1;
      F sum[kRows * kChains];
      MX_UNROLL for (int j = 0; j < 8; ++j) {
        const F v = table.Decode(packed, j);
        MX_UNROLL for (int m = 0; m < kRows; ++m) {
          const F row = Load<F>(x + m * depth + j * kLanes);
          F& chain = sum[m + j % kChains];
          chain = j < kChains ? v * row : Fma(v, row, chain);
        }
      }
      if constexpr (kChains == 2) sum[0] += sum[1];
      const F scale = RepeatLanes<kGranule / 8>(w.scales[i] + s * (kStep / kGranule));
      MX_UNROLL for (int m = 0; m < kRows; ++m) total[i][m][0] = Fma(sum[m], scale, total[i][m][0]);
    }
  }
  SumChains(total, sums);
}
#endif

#ifdef MX_HAS_SIXES
// The same with four 6-bit codes in each lane. `table_data` is the values of a ValueTable.
template <int kGranule, int kRows>
void SixKernel(const Pair& w, const float* x, int64_t depth, const void* table_data,
               float (*sums)[kGroup]) {
  const SixTable table(static_cast<const float*>(table_data));
  constexpr int kBytes = kStep * 6 / 8;
  F total[2][kRows][1] = {};
  for (int64_t s = 0; s < depth / kStep; ++s) {
    MX_UNROLL for (int half = 0; half < 2; ++half, x += kQuad) {
      MX_UNROLL for (int i = 0; i < 2; ++i) {
        ForgetLoads<kRows>(x);
        Prefetch(w.data[i], s * kBytes + half * (kBytes / 2) + kPrefetchBytes);
        const U spread = SixTable::Spread(w.data[i] + s * kBytes, half);
        F sum[kRows];
        MX_UNROLL for (int j = 0; j < 4; ++j) {
          const F v = table.Decode(spread, j);
          MX_UNROLL for (int m = 0; m < kRows; ++m) {
            const F row = Load<F>(x + m * depth + j * kLanes);
            sum[m] = j == 0 ? v * row : Fma(v, row, sum[m]);
          }
        }
        const F scale =
            RepeatLanes<kGranule / 4>(w.scales[i] + (2 * s + half) * (kQuad / kGranule));
        MX_UNROLL for (int m = 0; m < kRows; ++m) total[i][m][0] =
            Fma(sum[m], scale, total[i][m][0]);
      }
    }
  }
  SumChains(total, sums);
}
#endif

#ifdef MX_HAS_PERMUTED_LOOKUP
// One row of x, each chunk of it permuted as the values come, which is scaled and exact. A block
// is looked up a turn before it is used, or the lookup's latency would idle the multipliers.
inline void Mxfp4Kernel(const Pair& w, const float* x, int64_t depth, const void*,
                        float (*sums)[kGroup]) {
  const Mxfp4Table& table = Mxfp4Table::Get();
  const auto look_up = [&](int i, int64_t block) __attribute__((always_inline)) {
    return table.Permuted(w.data[i], w.scale_codes[i], block);
  };
  F total[2][1][2] = {};
  LookedUp next[2] = {look_up(0, 0), look_up(1, 0)};
  const auto turn = [&](int64_t block) __attribute__((always_inline)) {
    MX_UNROLL for (int i = 0; i < 2; ++i) {
      const LookedUp values = std::exchange(next[i], look_up(i, block));
      MX_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
        total[i][0][j % 2] = Fma(values[j], Load<F>(x + j * kLanes), total[i][0][j % 2]);
      }
    }
    x += kChunk;
  };
  const int64_t last = depth / kChunk - 1;
  for (int64_t block = 1; block < last; block += 2) {
    MX_UNROLL for (const uint8_t* data : w.data)
        Prefetch(data, block * (kChunk / 2) + kPrefetchBytes);
    turn(block);
    turn(block + 1);
  }
  turn(last);
  turn(last);  // What this looks up is not used.
  SumChains(total, sums);
}
#endif

// Like a PairKernel, for two runs of floats, which zeros follow up to a whole chunk.
template <int kRows>
void FloatKernel(const float* const* w, const float* x, int64_t depth, int64_t count,
                 float (*sums)[kGroup]) {
  constexpr int kChains = Min(kGroup / kRows, kChunkVectors);  // To hide the additions' latency.
  F total[2][kRows][kChains] = {};
  for (int64_t k = 0; k < count; k += kChunk) {
    MX_UNROLL for (int j = 0; j < kChunkVectors; ++j) {
      const int64_t at = k + j * kLanes;
      F weights[2];
      MX_UNROLL for (int i = 0; i < 2; ++i) {
        if (j * kLanes % 16 == 0) Prefetch(w[i], at * sizeof(float) + kPrefetchBytes);
        KeepInRegister(weights[i] = Load<F>(w[i] + at));
      }
      MX_UNROLL for (int m = 0; m < kRows; ++m) {
        F row = Load<F>(x + m * depth + at);
        KeepInRegister(row);
        MX_UNROLL for (int i = 0; i < 2; ++i) {
          total[i][m][j % kChains] = Fma(weights[i], row, total[i][m][j % kChains]);
        }
      }
    }
  }
  SumChains(total, sums);
}

}  // namespace mx::MX_ISA
