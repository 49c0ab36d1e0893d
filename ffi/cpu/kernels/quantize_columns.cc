// Each vector lane works down one column of the dense array, so a block's maximum and scale need
// no shuffle. Only the packed words are transposed, and they are 4 to 16 times fewer.
// Fake quantization transposes nothing.
#include "kernels/quantize_columns.h"

#include <algorithm>

#include "kernels/scale_rules.h"
#include "kernels/tiling.h"

namespace mx::MX_ISA {
namespace {

constexpr int64_t kTileColumns = 1024;
constexpr int64_t kTileWords = 32;  // Of a packed row: whole cache lines.
// The odd number of cache lines spreads a buffer's rows over the cache's sets.
constexpr int64_t kStride = kTileColumns + 16;

struct Buffers {
  float words[kTileWords][kStride], scales[kTileWords][kStride];
  float rows[2][4][kStride], zeros[kStride], tensor_scale[kStride], factors[kStride];
  int32_t largest[kStride], finite[kStride];
  uint32_t spread[kStride], stream[kStride];  // What Hash takes at depth zero.
};

// The four codes of each lane, one per byte, as a bit string.
template <int kBits>
MX_INLINE U JoinCodes(U codes) {
  if constexpr (kBits == 8) return codes;
  const UH pairs = (UH(codes) & 0xff) | UH(codes) >> 8 << kBits;
  return U(DotHalves(I(pairs), Splat(1 + (0x10000 << 2 * kBits % 16))));
}

Buffers& ThreadBuffers() {
  thread_local Scratch scratch;
  return *scratch.Get<Buffers>(1);
}

// In place of an element's width: the result is values, not codes.
constexpr int kFake = 32;

template <int kBits, bool kDivide, bool kStochastic>
class ColumnQuantizer {
 public:
  // Columns [column, column + columns) of the matrix `plane` of the dense array.
  ColumnQuantizer(const QuantizeProblem& p, int64_t plane, int64_t column, int64_t columns)
      : p_(p),
        block_size_(p.q.format.block_size),
        block_words_(block_size_ * kBits / 32),
        row_(plane * p.inner + column),
        origin_(plane * p.q.length * p.inner + column),
        columns_(columns),
        chooser_(p.q.format, p.x.element, p.rule, kStochastic),
        encoder_(p.q.format.element),
        b_(ThreadBuffers()) {
    std::fill_n(b_.zeros, RoundUp(columns, kLanes), 0.0f);
    std::fill_n(b_.largest, RoundUp(columns, kLanes), 0);
    std::fill_n(b_.tensor_scale, RoundUp(columns, kLanes), 1.0f);
    if (p.q.tensor_scale) std::copy_n(p.q.tensor_scale + row_, columns, b_.tensor_scale);
    if constexpr (kStochastic) SeedColumns();
  }

  // A block's maxima are found while the one before it is encoded, so memory is never idle.
  void Run(int64_t first_block, int64_t last_block) {
    const int64_t per_tile = kBits == kFake ? 1 : kTileWords / block_words_;
    for (int64_t k = 0; k < block_size_; k += 4) {
      Sweep<true, false>((first_block - 1) * block_size_ + k, 0);
    }
    for (int64_t first = first_block; first < last_block; first += per_tile) {
      const int64_t blocks = Min(per_tile, last_block - first);
      for (int64_t b = 0; b < blocks; ++b) {
        ChooseScales(b_.scales[b]);
        for (int64_t k = b * block_size_; k < (b + 1) * block_size_; k += 4) {
          const int64_t depth = first * block_size_ + k;
          first + b + 1 < last_block ? Sweep<true, true>(depth, k * kBits)
                                     : Sweep<false, true>(depth, k * kBits);
        }
      }
      if constexpr (kBits != kFake) Write(first, blocks);
    }
  }

 private:
  void SeedColumns() const {
    const Noise& noise = p_.noise;
    const int64_t period = noise.counter.size();
    for (int64_t c = 0; c < columns_; ++c) {
      const int64_t position = (row_ + c) * p_.q.length;
      const uint32_t* seed = noise.seeds + position / period * 2;
      b_.spread[c] =
          (seed[0] + static_cast<uint32_t>(noise.counter.at(position % period))) * kGolden;
      b_.stream[c] = seed[1];
    }
  }

  const float* Row(int64_t depth, float* buffer) const {
    if (depth >= p_.q.length) return b_.zeros;
    return ViewDense(p_.x, p_.q.rows * p_.q.length, origin_ + depth * p_.inner, columns_, buffer);
  }

  void ChooseScales(float* scales) const {
    for (int64_t c = 0; c < columns_; c += kLanes) {
      const I largest = Load<I>(b_.largest + c);
      const F tensor_scale = Load<F>(b_.tensor_scale + c);
      const I scale = chooser_.Scale(largest, tensor_scale, 0);
      Store(scales + c, kBits == kFake ? chooser_.Value(scale) : F(scale));
      Store(b_.factors + c, chooser_.Factor(scale, tensor_scale));
      Store(b_.finite + c, largest < kExponentMask);
      Store(b_.largest + c, I{});
    }
  }

  // Encodes the four rows at `depth` to bit `bit` of the tile, and measures those a block later.
  template <bool kMeasure, bool kEncode>
  void Sweep(int64_t depth, int64_t bit) const {
    const Encoder encoder = encoder_;
    Buffers& b = b_;
    const float *now[4] = {}, *later[4] = {};
    for (int j = 0; j < 4; ++j) {
      if (kEncode) now[j] = Row(depth + j, b.rows[0][j]);
      if (kMeasure) later[j] = Row(depth + block_size_ + j, b.rows[1][j]);
    }
    const int64_t columns = columns_, bytes = p_.x.element.bits / 8, shift = bit % 32;
    ReadAhead upcoming{p_.x.data, (origin_ + (depth + block_size_ + 4) * p_.inner) * bytes,
                       columns * bytes, p_.inner * bytes, bytes};
    float* words = b.words[kBits == kFake ? 0 : bit / 32];
    const uint32_t step =
        kStochastic ? static_cast<uint32_t>(p_.noise.counter.strides.back()) * kGolden : 0;
    for (int64_t c = 0; c < columns; c += kLanes) {
      if constexpr (kMeasure) {
        upcoming.Step<kQuad, 2>();
        I largest = Load<I>(b.largest + c);
        MX_UNROLL for (const float* x : later) largest = Max(largest, Magnitude(Load<F>(x + c)));
        Store(b.largest + c, largest);
      }
      if constexpr (kEncode) {
        const F factor = Load<F>(b.factors + c);
        F y[4];
        U random[4];
        MX_UNROLL for (int j = 0; j < 4; ++j) {
          y[j] = ApplyFactor(Load<F>(now[j] + c), factor, kDivide);
          if constexpr (kStochastic) {
            const U spread = Load<U>(b.spread + c) + static_cast<uint32_t>(depth + j) * step;
            random[j] = Hash(spread, Load<U>(b.stream + c));
          }
        }
        if constexpr (kBits == kFake) {
          MX_UNROLL for (int j = 0; j < 4; ++j) {
            const F rounded = kStochastic ? encoder.RoundStochastically(Magnitude(y[j]), random[j])
                                          : encoder.Round(Magnitude(y[j]));
            const F value = encoder.WithSign(rounded, y[j]) * Load<F>(b.scales[0] + c);
            Store(b.words[j] + c, kDivide ? value * Load<F>(b.tensor_scale + c) : value);
          }
        } else {
          const UB codes = kStochastic ? encoder.StochasticQuad(y, random) : encoder.NearestQuad(y);
          const U piece = JoinCodes<kBits>(Interleaved(codes)) & Load<U>(b.finite + c);
          Store(words + c, kBits < 8 && shift ? Load<U>(words + c) | piece << shift : piece);
          if (kBits == 6 && shift > 8) Store(words + kStride + c, piece >> (32 - shift));
        }
      }
    }
    for (int j = 0; kEncode && kBits == kFake && j < Min<int64_t>(4, p_.q.length - depth); ++j) {
      WriteDense(b.words[j], columns, {p_.fake, p_.x.element}, origin_ + (depth + j) * p_.inner);
    }
  }

  void Write(int64_t first, int64_t blocks) const {
    const Packed& q = p_.q;
    const int64_t columns = columns_, row_blocks = q.row_blocks, at = row_ * row_blocks + first;
    const int64_t words = blocks * block_words_, row_words = row_blocks * block_words_;
    float* data = reinterpret_cast<float*>(q.data) + at * block_words_;
    // Stores to lines that are not cached would wait for them one after another.
    constexpr int64_t kBand = 16;
    for (int64_t c = 0; c < columns; c += kBand) {
      for (int64_t r = c + kBand; r < Min(c + 2 * kBand, columns); ++r) {
        for (int64_t i = 0; i < words; i += 16) Prefetch<2>(data, 4 * (r * row_words + i));
      }
      Transpose(b_.words[0] + c, kStride, words, Min(kBand, columns - c), data + c * row_words,
                row_words);
    }
    if (q.format.scale == ScaleType::kF32) {
      return Transpose(b_.scales[0], kStride, blocks, columns,
                       reinterpret_cast<float*>(q.scales) + at, row_blocks);
    }
    const float* from = b_.scales[0];
    uint8_t* to = q.scales + at;
    for (int64_t c = 0; c < columns; ++c) {
      Prefetch<2>(to, (c + kBand) * row_blocks);
      for (int64_t b = 0; b < blocks; ++b) to[c * row_blocks + b] = BitsOf(from[b * kStride + c]);
    }
  }

  const QuantizeProblem& p_;
  const int64_t block_size_, block_words_, row_, origin_, columns_;
  const ScaleChooser chooser_;
  const Encoder encoder_;
  Buffers& b_;
};

template <int kBits, bool kDivide, bool kStochastic>
void RunStrip(const QuantizeProblem& p, int64_t plane, int64_t column, int64_t columns,
              int64_t first_block, int64_t last_block) {
  ColumnQuantizer<kBits, kDivide, kStochastic>(p, plane, column, columns)
      .Run(first_block, last_block);
}

}  // namespace

bool QuantizeColumns(const QuantizeProblem& p, const Executor& executor) {
  const Format& format = p.q.format;
  const int64_t block_bits = format.block_size * format.element.bits;
  if (p.given || p.block_rows > 1 || p.rule == ScaleRule::kMse || p.inner < kLanes) return false;
  if (block_bits % 32 || block_bits > 32 * kTileWords) return false;
  // Strips of columns are cut along the depth too, if the threads need more of them.
  const int64_t across = CeilDiv(p.inner, kTileColumns), planes = p.q.rows / p.inner;
  const int64_t cuts = CeilDiv(4 * executor.threads, planes * across);
  const int64_t width = Min(p.inner, kTileColumns);
  const int64_t task_blocks =
      RoundUp(Max(CeilDiv(p.q.row_blocks, cuts), CeilDiv(kTaskSize, width * format.block_size)),
              32 * kTileWords / block_bits);
  const int64_t down = CeilDiv(p.q.row_blocks, task_blocks), strips = planes * down * across;
  const int64_t per_task = CeilDiv(kTaskSize, p.q.length * width);
  void (*run)(const QuantizeProblem&, int64_t, int64_t, int64_t, int64_t, int64_t) = nullptr;
  WithConstant<2, 4, 6, 8, kFake>(p.fake ? kFake : format.element.bits, [&](auto bits) {
    WithConstant<0, 1>(Divides(format.scale), [&](auto divide) {
      WithConstant<0, 1>(p.noise.seeds != nullptr, [&](auto stochastic) {
        run = RunStrip<decltype(bits)::value, decltype(divide)::value, stochastic>;
      });
    });
  });
  // Strips that lie side by side share the pages of a dense result, but not of a packed one.
  (p.fake ? ParallelForApart : ParallelFor)(executor, CeilDiv(strips, per_task), [&](int64_t task) {
    for (int64_t i = task * per_task; i < Min(strips, (task + 1) * per_task); ++i) {
      const int64_t column = i % across * kTileColumns, block = i / across % down * task_blocks;
      run(p, i / across / down, column, Min(kTileColumns, p.inner - column), block,
          Min(block + task_blocks, p.q.row_blocks));
    }
  });
  return true;
}

}  // namespace mx::MX_ISA
