// The general product in f32.
//
// Resident rows lie in the vector lanes and streamed values are broadcast, so the streamed side
// is used in the order in which it decodes and is never transposed. A panel of it stays in the
// first-level cache while a block of the resident side passes by from the second.
#include "kernels/product.h"

namespace mx::MX_ISA {
namespace {

constexpr int kPanel = 2 * kLanes;   // Resident rows per register tile.
constexpr int64_t kBlockRows = 256;  // Resident rows per task.
// The most streamed rows per task. Every task loads its resident rows from memory again, so with
// many of those it takes more, unless it has to hold them all decoded.
constexpr int64_t kTaskRows = 192, kLongTaskRows = 768;
constexpr int64_t kMinDepth = 256, kMaxDepth = 768;
constexpr int64_t kMaxKeptFloats = 1 << 20;
// The odd number of cache lines spreads the rows of a decoded buffer over the cache's sets.
constexpr int64_t kAlongStride = kMaxDepth + 16, kAcrossStride = kTaskRows + 16;

// Where the streamed values are: decoded as [rows, depth] or [depth, rows], or still in their
// dense array, whose rows are a run-time distance apart.
enum Layout { kAlong, kAcross, kInPlace };

// sums[kGemmRows][kPanel] (+)= w * x[depth][kPanel], for the first kVectors vectors of a panel.
template <int kVectors, Layout kLayout>
void RegisterTile(const float* w, int64_t w_stride, const float* x, int64_t depth, float* sums,
                  int64_t stride, bool first) {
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

// The resident side as [depth block][panel][depth in block][kPanel].
struct Panels {
  float* data;
  int64_t rows, block_depth;

  float* at(int64_t k, int64_t row) const { return data + k * rows + row * block_depth; }
};

void CopyRows(const Matrix& m, const Panels& panels, int64_t row, int64_t k) {
  thread_local Scratch scratch;
  float* buffer = scratch.Get<float>(kChunk * kAlongStride);
  const int64_t rows = Min<int64_t>(kChunk, m.rows - row),
                depth = Min(panels.block_depth, m.depth - k);
  m.Read(row, rows, k, depth, buffer, m.across() ? kChunk : kAlongStride);
  for (int64_t r = 0; r < rows; r += kPanel) {
    float* to = panels.at(k, row + r);
    const int64_t used = Min<int64_t>(kPanel, rows - r);
    if (used < kPanel) std::memset(to, 0, depth * kPanel * sizeof(float));
    if (!m.across()) Transpose(buffer + r * kAlongStride, kAlongStride, used, depth, to, kPanel);
    for (int64_t i = 0; m.across() && i < depth; ++i) {
      // A constant size for the usual case lets the compiler copy inline.
      const float* from = buffer + i * kChunk + r;
      used == kPanel ? std::memcpy(to + i * kPanel, from, kPanel * sizeof(float))
                     : std::memcpy(to + i * kPanel, from, used * sizeof(float));
    }
  }
}

void RunTask(const Product& p, const Panels& panels, int64_t row, int64_t rows, int64_t column,
             int64_t columns) {
  const Matrix& w = p.streamed;
  const int64_t stride = RoundUp(columns, kPanel) | 16, size = RoundUp(rows, kGemmRows) * stride;
  // Against a few panels, copying f32 values would cost as much as multiplying them.
  const bool in_place = !w.reader && w.factor->dense.element.bits == 32 && columns <= 2 * kPanel;
  thread_local Scratch scratch;
  float* sums = scratch.Get<float>(size + kMinDepth * kAcrossStride);
  float* decoded = sums + size;
  for (int64_t k = 0; k < p.depth(); k += panels.block_depth) {
    const int64_t depth = Min(panels.block_depth, p.depth() - k);
    if (w.across()) w.Read(row, rows, k, depth, decoded, kAcrossStride);
    for (int64_t r = 0; r < rows; r += kGemmRows) {
      const auto multiply = [&](auto one_vector, auto two_vectors, const float* values) {
        for (int64_t c = 0; c < columns; c += kPanel) {
          (columns - c > kLanes ? two_vectors : one_vector)(values, p.depth(),
                                                            panels.at(k, column + c), depth,
                                                            sums + r * stride + c, stride, k == 0);
        }
      };
      // A short last panel is filled with zeros, since stale subnormals would be slow.
      const int64_t used = Min<int64_t>(kGemmRows, rows - r), unused = kGemmRows - used;
      if (w.across()) {
        const int64_t share = CeilDiv(depth * kGemmRows, rows);
        w.Prefetch(row, rows, k + depth + r / kGemmRows * share, share);
        for (int64_t i = 0; unused && i < depth; ++i) {
          std::memset(decoded + i * kAcrossStride + rows, 0, unused * sizeof(float));
        }
        multiply(RegisterTile<1, kAcross>, RegisterTile<2, kAcross>, decoded + r);
      } else if (in_place && !unused) {
        const auto* data = static_cast<const float*>(w.factor->dense.data);
        multiply(RegisterTile<1, kInPlace>, RegisterTile<2, kInPlace>,
                 data + w.stored_row(row + r) * p.depth() + k);
      } else {
        w.Read(row + r, used, k, depth, decoded, kAlongStride);
        std::memset(decoded + used * kAlongStride, 0, unused * kAlongStride * sizeof(float));
        const bool more = r + kGemmRows < rows;
        w.Prefetch(more ? row + r + kGemmRows : row, kGemmRows, more ? k : k + depth, depth);
        multiply(RegisterTile<1, kAlong>, RegisterTile<2, kAlong>, decoded);
      }
    }
  }
  p.Write(sums, stride, row, rows, column, columns);
}

}  // namespace

void Gemm(const Product& p, const Executor& pool) {
  const int64_t rows = p.streamed.rows, columns = p.resident.rows;
  const bool small = static_cast<double>(rows) * columns * p.depth() < 8 * kTaskWork;
  const Executor& executor = small ? Executor() : pool;
  const bool across = p.streamed.across();
  const int64_t task_columns = RoundUp(CeilDiv(columns, CeilDiv(columns, kBlockRows)), kPanel);
  const int64_t wanted =
      across ? kMinDepth : Min(kMaxDepth, kMinDepth * (kBlockRows / task_columns));
  const int64_t block_depth = RoundUp(CeilDiv(p.depth(), CeilDiv(p.depth(), wanted)), kChunk);

  // Kept between calls while it is small, since fresh pages are slow to touch.
  thread_local Scratch kept;
  Scratch fresh;
  Panels panels{nullptr, RoundUp(columns, kPanel), block_depth};
  const int64_t size = panels.rows * RoundUp(p.depth(), block_depth);
  panels.data = (size <= kMaxKeptFloats ? kept : fresh).Get<float>(size);
  const int64_t groups = CeilDiv(columns, kChunk);
  const Executor& copier = columns * p.depth() < kTaskWork ? Executor() : executor;
  ParallelFor(copier, groups * CeilDiv(p.depth(), block_depth), [&](int64_t task) {
    CopyRows(p.resident, panels, task % groups * kChunk, task / groups * block_depth);
  });

  // Several tasks per thread even out the finish. Across, a task starts at a whole chunk.
  const int64_t blocks = CeilDiv(columns, task_columns);
  const int64_t most = across || columns <= 64 ? kTaskRows : kLongTaskRows;
  const int64_t bands =
      RoundUp(Max(CeilDiv(rows, most), CeilDiv(2 * executor.threads, blocks)), executor.threads);
  const int64_t task_rows = Min(most, RoundUp(CeilDiv(rows, bands), across ? 96 : kGemmRows));
  const int64_t tasks_down = CeilDiv(rows, task_rows);
  ParallelFor(executor, tasks_down * blocks, [&](int64_t task) {
    const int64_t row = task % tasks_down * task_rows, column = task / tasks_down * task_columns;
    RunTask(p, panels, row, Min(task_rows, rows - row), column,
            Min(task_columns, columns - column));
  });
}

}  // namespace mx::MX_ISA
