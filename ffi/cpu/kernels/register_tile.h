// The inner loop of gemm.cc, and the work on the streamed side that can run inside it.
#pragma once

#include "kernels/mxfp4_table.h"
#include "kernels/product.h"

namespace mx::MX_ISA {

constexpr int kPanel = 2 * kLanes;  // Resident rows per register tile.
// The most that a buffer of streamed values holds: depth if along, and rows if across.
constexpr int64_t kMaxDepth = 768, kTaskRows = 192;
// The odd number of cache lines spreads the rows of a decoded buffer over the cache's sets.
constexpr int64_t kAlongStride = kMaxDepth + 16, kAcrossStride = kTaskRows + 16;

// Where the streamed values are: decoded as [rows, depth] or [depth, rows], or still in their
// dense array, whose rows are a run-time distance apart.
enum Layout { kAlong, kAcross, kInPlace };

// sums[kGemmRows][kPanel] (+)= w * x[depth][kPanel], for the first kVectors vectors of a panel.
// Unless null, prepare(row, chunk) is called for each chunk of `w` while the one before is in use.
// Its work then takes execution units, or waits for memory, alongside the multiplications.
template <int kVectors, Layout kLayout, class Prepare>
void RegisterTile(const float* w, int64_t w_stride, const float* x, int64_t depth, float* sums,
                  int64_t stride, bool first, Prepare prepare) {
  const int64_t row_step = kLayout == kAlong ? kAlongStride : kLayout == kAcross ? 1 : w_stride;
  constexpr int64_t kDepthStep = kLayout == kAcross ? kAcrossStride : 1;
  F total[kGemmRows][kVectors] = {};
  MX_UNROLL for (int r = 0; r < kGemmRows; ++r) Prefetch(sums, r * stride * sizeof(float));
  const auto step = [&](int k) __attribute__((always_inline)) {
    F lanes[kVectors];
    MX_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = Load<F>(x + k * kPanel + v * kLanes);
    MX_UNROLL for (int r = 0; r < kGemmRows; ++r) {
      const F weight = Splat(w[r * row_step + k * kDepthStep]);
      MX_UNROLL for (int v = 0; v < kVectors; ++v) total[r][v] = Fma(weight, lanes[v], total[r][v]);
    }
  };
  if constexpr (!std::is_null_pointer_v<Prepare>) {
    MX_UNROLL for (int r = 0; r < kGemmRows; ++r) prepare(r, 0);
    for (int64_t next = 1; depth > kChunk; ++next) {
      MX_UNROLL for (int r = 0; r < kGemmRows; ++r) {
        prepare(r, next);
        const int begin = r * kChunk / kGemmRows, end = (r + 1) * kChunk / kGemmRows;
        MX_UNROLL for (int k = begin; k < end; ++k) step(k);
      }
      depth -= kChunk, x += kChunk * kPanel, w += kChunk;
    }
  }
  constexpr int kUnroll = kLayout == kInPlace ? 4 : 8;  // Run-time strides cost registers.
  for (; depth >= kUnroll; depth -= kUnroll, x += kUnroll * kPanel, w += kUnroll * kDepthStep) {
    MX_UNROLL for (int k = 0; k < kUnroll; ++k) step(k);
  }
  for (int k = 0; k < depth; ++k) step(k);
  MX_UNROLL for (int r = 0; r < kGemmRows; ++r) {
    MX_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* sum = sums + r * stride + v * kLanes;
      Store(sum, first ? total[r][v] : total[r][v] + Load<F>(sum));
    }
  }
}

// A `prepare` that prefetches the packed rows from (row, k) on. Their few scales start at once.
inline auto Prefetcher(const Matrix& w, int64_t row, int64_t k, int64_t depth) {
  w.PrefetchScales(row, kGemmRows, k, depth);
  const Packed& q = w.packed();
  const int64_t row_bytes = q.row_bytes(), chunk_bytes = q.format.bytes(kChunk);
  const int64_t start = w.stored_row(row) * row_bytes + q.format.bytes(k);
  return [=, data = q.data](int r, int64_t chunk) __attribute__((always_inline)) {
    Prefetch(data, start + r * row_bytes + chunk * chunk_bytes);
  };
}

#ifdef MX_HAS_BF16_LOOKUP
// One that also decodes the MXFP4 rows from (row, k) on.
template <class Prefetches>
auto Mxfp4Decoder(const Matrix& w, int64_t row, int64_t k, float* to, Prefetches prefetch) {
  const Packed& q = w.packed();
  const int64_t row_blocks = q.row_blocks, first = w.stored_row(row) * row_blocks + k / kChunk;
  const uint8_t *data = q.data + first * (kChunk / 2), *scales = q.scales + first;
  return [=, &table = Mxfp4Table::Get()](int r, int64_t chunk) __attribute__((always_inline)) {
    prefetch(r, chunk);
    table.Decode(data, scales, r * row_blocks + chunk, to + r * kAlongStride + chunk * kChunk);
  };
}
#endif

// One that copies f32 rows from (row, k) on, and prefetches those from (next_row, next_k).
inline auto Copier(const Matrix& w, int64_t row, int64_t k, int64_t next_row, int64_t next_k,
                   float* to) {
  const float* from = w.floats(row, k);
  const int64_t stride = w.depth, ahead = (next_row - row) * stride + next_k - k;
  return [=](int r, int64_t chunk) __attribute__((always_inline)) {
    const float* values = from + r * stride + chunk * kChunk;
    MX_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
      if (i % 16 == 0) Prefetch(values, (ahead + i) * sizeof(float));
      Store(to + r * kAlongStride + chunk * kChunk + i, Load<F>(values + i));
    }
  };
}

}  // namespace mx::MX_ISA
