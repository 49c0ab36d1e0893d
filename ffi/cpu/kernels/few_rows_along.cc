// A few resident rows against streamed rows that lie along the depth: matrix times vector.
//
// The fast loops multiply by a block's scale after summing over it, and leave out the decoder's
// factor until the end. So that this cannot underflow where the true product does not, both sides
// are scaled up. It can overflow instead, and any result that is not finite is computed again
// from exactly dequantized values.
#include <cmath>
#include <optional>

#include "kernels/product.h"

namespace mx::MX_ISA {
namespace {

constexpr int kGroup = 4;          // The most resident rows that one pass serves.
constexpr int kStep = 8 * kLanes;  // The depth is padded to this: a vector of nibbles.
constexpr int64_t kPrefetchBytes = 2048;

// Two streamed rows are worked on together, so that they share the loads of x.
struct Pair {
  const uint8_t* data[2];
  const float* scales[2];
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

template <class Decoder, int kGranule, int kRows>
void ChunkKernel(const Pair& w, const float* x, int64_t depth, const void* table_data,
                 float (*sums)[kGroup]) {
  constexpr int kVectors = kGranule / kLanes, kChunkBytes = kChunk * Decoder::kBits / 8;
  F total[2][kRows] = {};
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
          total[i][m] = Fma(sum, scale, total[i][m]);
        }
      }
    }
  }
  MX_UNROLL for (int i = 0; i < 2; ++i) {
    MX_UNROLL for (int m = 0; m < kRows; ++m) sums[i][m] = Sum(total[i][m]);
  }
}

#ifdef MX_HAS_SHUFFLE
// Each 32-bit lane holds eight codes of one block, so nothing has to cross lanes if x is permuted
// to match. `table_data` is the NibbleTable.
template <int kGranule, int kRows>
void NibbleKernel(const Pair& w, const float* x, int64_t depth, const void* table_data,
                  float (*sums)[kGroup]) {
  const NibbleTable table = *static_cast<const NibbleTable*>(table_data);
  F total[2][kRows] = {};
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
      MX_UNROLL for (int m = 0; m < kRows; ++m) total[i][m] = Fma(sum[m], scale, total[i][m]);
    }
  }
  MX_UNROLL for (int i = 0; i < 2; ++i) {
    MX_UNROLL for (int m = 0; m < kRows; ++m) sums[i][m] = Sum(total[i][m]);
  }
}
#endif

// The same for two runs of floats, which zeros follow up to a whole chunk.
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
  MX_UNROLL for (int i = 0; i < 2; ++i) {
    MX_UNROLL for (int m = 0; m < kRows; ++m) {
      MX_UNROLL for (int c = 1; c < kChains; ++c) total[i][m][0] += total[i][m][c];
      sums[i][m] = Sum(total[i][m][0]);
    }
  }
}

class Gemv {
 public:
  explicit Gemv(const Product& p)
      : p_(p), w_(p.streamed), rows_(p.resident.rows), depth_(RoundUp(p.depth(), kStep)) {
    if (w_.reader && Granule(w_.packed().format) >= 16) ChooseKernel(w_.packed().format);
    const int64_t size = RoundUp(rows_, group_) * depth_;
    exact_x_ = copy_.Get<float>(2 * size);
    fast_x_ = exact_x_ + size;
  }

  void CopyResident() {
    p_.resident.ReadRows(0, rows_, 0, p_.depth(), exact_x_, depth_);
    for (int64_t m = 0; m < RoundUp(rows_, group_); ++m) {
      const int64_t used = m < rows_ ? p_.depth() : 0;
      std::memset(exact_x_ + m * depth_ + used, 0, (depth_ - used) * sizeof(float));
    }
    for (int64_t i = 0; kernel_ && exact_x_ + i < fast_x_; i += kStep) {
      if (permuted_) {
        Transpose(exact_x_ + i, 8, kLanes, 8, fast_x_ + i, kLanes);
      } else {
        for (int j = 0; j < kStep; ++j) fast_x_[i + j] = exact_x_[i + j] * x_gain_;
      }
    }
  }

  void Run(int64_t first, int64_t last) const {
    int64_t fast_end = first;
    if (kernel_) {
      // The fast loops read on to the padded depth, so the array's last rows may not take them.
      const Packed& q = w_.packed();
      const int64_t unsafe = (q.format.bytes(depth_) - 1) / q.row_bytes();
      fast_end = Max(first, Min(last, q.rows - unsafe - w_.stored_row(0)));
      FastRows(first, fast_end);
    }
    const int64_t half = CeilDiv(last - fast_end, 2);
    for (int64_t i = 0; i < half; ++i) ExactPair(fast_end + i, last - half + i);
  }

 private:
  void ChooseKernel(const Format& format) {
    table_ = w_.reader->table().values;
    WithConstant<16, 32>(Granule(format), [&](auto granule) {
      WithConstant<1, 2, kGroup>(group_, [&](auto rows) {
        constexpr int kGranule = decltype(granule)::value, kRows = decltype(rows)::value;
#ifdef MX_HAS_SHUFFLE
        if (HasSmallNibbles(format.element)) {
          nibbles_.emplace(MakeNibbleTable(format.element));
          table_ = &*nibbles_;
          kernel_ = NibbleKernel<kGranule, kRows>;
          permuted_ = true;
          factor_ = format.element.value(1) * 0x1p-24;
          return;
        }
#endif
        WithDecoder(format.element, [&](auto decoder) {
          kernel_ = ChunkKernel<decltype(decoder), kGranule, kRows>;
          x_gain_ = 0x1p24f;  // The smallest f16 is 2^-24.
          factor_ = decoder.Factor(format.element) / x_gain_;
        });
      });
    });
  }

  void FastRows(int64_t first, int64_t last) const {
    // Doubled, the smallest E8M0 scale is a normal number, which Intel's CPUs multiply faster.
    constexpr float kScaleGain = 2;
    const Packed& q = w_.packed();
    const int64_t granule = Granule(q.format), row_bytes = q.row_bytes();
    const int64_t row_granules = q.row_blocks * q.format.block_size / granule;
    const int64_t row_scale_bytes = q.row_blocks * q.format.scale_bytes();
    // Scales are decoded for several rows at once. Past a row's end they meet the zeros of x.
    const int64_t batch = Max<int64_t>(1, 512 / row_granules);
    const int64_t stride = RoundUp(batch * row_granules + kStep, 16);
    thread_local Scratch scratch;
    float* scales = scratch.Get<float>(2 * stride);
    // The two rows of a pair come from the two halves, so that each half is one forward stream.
    const int64_t half = CeilDiv(last - first, 2), starts[2] = {first, last - half};
    for (int64_t done = 0; done < half; done += batch) {
      const int64_t count = Min(batch, half - done);
      for (int i = 0; i < 2; ++i) {
        const int64_t row = w_.stored_row(starts[i] + done);
        w_.reader->ReadScales(q, row * row_granules, count * row_granules, kScaleGain,
                              scales + i * stride);
        std::memset(scales + i * stride + count * row_granules, 0, kStep / 8 * sizeof(float));
        for (int64_t line = 0; line < batch * row_scale_bytes; line += 64) {
          Prefetch(q.scales, (row + batch) * row_scale_bytes + line);
        }
      }
      for (int64_t r = 0; r < count; ++r) {
        Pair pair;
        for (int i = 0; i < 2; ++i) {
          pair.data[i] = q.data + w_.stored_row(starts[i] + done + r) * row_bytes;
          pair.scales[i] = scales + i * stride + r * row_granules;
        }
        bool finite[2] = {true, true};
        for (int64_t m = 0; m < rows_; m += group_) {
          float sums[2][kGroup];
          kernel_(pair, fast_x_ + m * depth_, depth_, table_, sums);
          for (int i = 0; i < 2; ++i) {
            const int64_t row = starts[i] + done + r;
            const double factor =
                factor_ / kScaleGain * (q.tensor_scale ? q.tensor_scale[w_.stored_row(row)] : 1);
            for (int64_t j = 0; j < Min(group_, rows_ - m); ++j) {
              finite[i] &= std::isfinite(p_.at(row, m + j) = sums[i][j] * factor);
            }
          }
        }
        for (int i = 0; i < 2; ++i) {
          if (!finite[i]) ExactPair(starts[i] + done + r, starts[i] + done + r);
        }
      }
    }
  }

  // Rows `first` and `second`, which may be the same one, from their exact values.
  void ExactPair(int64_t first, int64_t second) const {
    constexpr int64_t kSpan = 1024;
    alignas(64) float buffers[2][kSpan + kChunk];
    const int64_t rows[2] = {first, second};
    float totals[2][kFewRows] = {};
    for (int64_t k = 0; k < p_.depth(); k += kSpan) {
      const int64_t count = Min(kSpan, p_.depth() - k);
      const float* w[2];
      for (int i = 0; i < 2; ++i) w[i] = w_.ViewRow(rows[i], k, count, buffers[i]);
      WithConstant<1, 2, kGroup>(group_, [&](auto group) {
        for (int64_t m = 0; m < rows_; m += group) {
          float sums[2][kGroup];
          FloatKernel<group>(w, exact_x_ + m * depth_ + k, depth_, count, sums);
          for (int i = 0; i < 2; ++i) {
            for (int j = 0; j < group; ++j) totals[i][m + j] += sums[i][j];
          }
        }
      });
    }
    for (int i = 0; i < 2; ++i) {
      for (int64_t m = 0; m < rows_; ++m) p_.at(rows[i], m) = totals[i][m];
    }
  }

  const Product& p_;
  const Matrix& w_;
  const int64_t rows_, depth_, group_ = rows_ <= 2 ? rows_ : kGroup;
  Scratch copy_;
  float *exact_x_, *fast_x_;

  PairKernel kernel_ = nullptr;  // Null if every row takes the exact loop.
  const void* table_ = nullptr;
  bool permuted_ = false;
  float x_gain_ = 1;
  double factor_ = 1;  // From a kernel's sum to the result.
#ifdef MX_HAS_SHUFFLE
  std::optional<NibbleTable> nibbles_;
#endif
};

}  // namespace

void FewRowsAlong(const Product& p, const Executor& executor) {
  Gemv gemv(p);
  ParallelFor(executor, 1, [&](int64_t) { gemv.CopyResident(); });
  const int64_t rows = p.streamed.rows;
  const int64_t per_task =
      RoundUp(Max(CeilDiv(kTaskWork, p.depth()), rows / (32 * executor.threads)), 16);
  ParallelFor(executor, CeilDiv(rows, per_task),
              [&](int64_t task) { gemv.Run(task * per_task, Min(rows, (task + 1) * per_task)); });
}

}  // namespace mx::MX_ISA
