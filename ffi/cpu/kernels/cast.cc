// The elementwise casts, with or without a scale.
#include "kernels/codec.h"
#include "kernels/dense.h"
#include "kernels/kernels.h"

namespace mx::MX_ISA {
namespace {

constexpr int64_t kTile = 1024;
constexpr int64_t kTask = 64 * kTile;

struct Buffers {
  alignas(64) float values[kTile + kSlack] = {}, scales[kTile + kSlack] = {};
  alignas(64) uint32_t random[kTile + kSlack] = {};
  alignas(64) uint8_t codes[kTile + kSlack] = {};
};

void ApplyScale(const CastProblem& p, const float* x, int64_t start, int64_t count, Buffers& b) {
  const int64_t step = p.scale_index.strides.back();
  ForEachRun(p.scale_index, start, count, [&](int64_t at, int64_t length, int64_t first) {
    if (step == 0) {
      const F scale = Splat(p.scale[first]);
      for (int64_t i = 0; i < length; i += kLanes) Store(b.scales + at + i, scale);
    } else {
      for (int64_t i = 0; i < length; ++i) b.scales[at + i] = p.scale[first + i * step];
    }
  });
  for (int64_t i = 0; i < count; i += kLanes) {
    const F value = Load<F>(x + i), scale = Load<F>(b.scales + i);
    // CPUs differ in the sign of a NaN that they make, so it gets the sign a number would have.
    const I sign = (I(value) ^ I(scale)) & ~kMagnitudeMask;
    Store(b.values + i, Magnitude(p.divide ? value / scale : value * scale) | sign);
  }
}

// Returns whether it saw a value that is not finite. It rounds `count` up to whole quads.
template <bool kStochastic>
bool Encode(const Encoder encoder, const float* x, const uint32_t* random, int64_t count,
            const void* upcoming, int source_bits, uint8_t* codes) {
  I largest = {};
  for (int64_t i = 0; i < count; i += kQuad) {
    MX_UNROLL for (int j = 0; j < kQuad; j += 16) Prefetch(upcoming, (i + j) * (source_bits / 8));
    Prefetch(codes, i + kTile);
    F values[4];
    MX_UNROLL for (int j = 0; j < 4; ++j) {
      values[j] = Load<F>(x + i + j * kLanes);
      largest = Max(largest, Magnitude(values[j]));
    }
    Store(codes + i, InOrder(kStochastic ? encoder.StochasticQuad(values, random + i)
                                         : encoder.NearestQuad(values)));
  }
  return Sum(F(largest) * 0.0f) != 0;  // Zero times anything but a finite number is NaN.
}

void MendNonFinite(const Encoder encoder, const float* x, int64_t count, uint8_t* codes) {
  for (int64_t i = 0; i < count; i += kQuad) {
    I mended[4];
    MX_UNROLL for (int j = 0; j < 4; ++j) {
      mended[j] = encoder.NonFinite(Load<F>(x + i + j * kLanes), LoadU8(codes + i + j * kLanes));
    }
    Store(codes + i, InOrder(NarrowQuad(mended)));
  }
}

void CastRange(const CastProblem& p, int64_t first, int64_t last) {
  Buffers b;
  const bool narrows = p.target.bits <= 8;
  const Encoder encoder(narrows ? p.target : kE4M3, p.saturate, p.keep_inf);
  const int source_bits = Max(p.x.element.bits, 8);
  for (int64_t start = first; start < last; start += kTile) {
    const int64_t count = Min(kTile, last - start);
    const float* x = ViewDense(p.x, p.count, start, count, b.values);
    if (p.scale) {
      ApplyScale(p, x, start, count, b);
      x = b.values;
    }
    if (!narrows) {
      WriteDense(x, count, p.y, start);
      continue;
    }
    if (p.noise.seeds) RandomBits(p.noise, start, count, b.random);
    const void* upcoming = static_cast<uint8_t*>(p.x.data) + (start + count) * source_bits / 8;
    // A whole tile is whole quads, so its codes can go straight to a narrow result.
    uint8_t* result = p.y.element.bits <= 8 ? static_cast<uint8_t*>(p.y.data) + start : nullptr;
    uint8_t* codes = result && count == kTile ? result : b.codes;
    const auto encode = p.noise.seeds ? Encode<true> : Encode<false>;
    if (encode(encoder, x, b.random, count, upcoming, source_bits, codes)) {
      MendNonFinite(encoder, x, count, codes);
    }
    if (result) {
      if (codes != result) std::memcpy(result, codes, count);
    } else {
      ReadDense({b.codes, p.target}, 0, count, b.values);
      WriteDense(b.values, count, p.y, start);
    }
  }
}

}  // namespace

void Cast(const CastProblem& p, const Executor& executor) {
  ParallelForApart(executor, CeilDiv(p.count, kTask), [&](int64_t task) {
    CastRange(p, task * kTask, Min(p.count, (task + 1) * kTask));
  });
}

}  // namespace mx::MX_ISA
