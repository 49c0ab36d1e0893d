// The product of two 4-bit operands, in integers.
//
// In units of their step, E2M1 and INT4 values lie within 12 of zero, so a block's products sum
// exactly in int16. The byte multiply wants one side unsigned: the streamed side gets an offset of
// 12, and each sum starts from minus 12 times the resident side's. The layout follows gemm.cc.
#include <atomic>
#include <cmath>

#include "kernels/product.h"

namespace mx::MX_ISA {

#ifndef MX_HAS_BYTE_DOT
bool NibbleGemm(const Product&, const Executor&) { return false; }
#else
namespace {

constexpr int kOffset = 12;
constexpr int kRows = kWide ? 6 : 4;  // Streamed rows per register tile.
constexpr int kPanel = 2 * kLanes;
constexpr int64_t kBlockRows = 256, kTaskRows = 32 * kRows, kDepth = 1024;

// One block of a panel of resident rows. A 32-bit word of packed codes gives two words of bytes:
// those of its low nibbles, and those of its high ones.
template <int kBlock>
struct ResidentBlock {
  I values[kBlock / 8][2][2];  // [word][low or high][vector]
  H start[2];
  F scales[2];
};

struct StreamedPanel {
  alignas(64) int32_t values[kRows][2][kDepth / 8 + 16];
  alignas(64) float scales[kRows][kDepth / 16 + 2 * kChunk + 16];
};

template <int kBlock>
void RegisterTile(const StreamedPanel& w, const ResidentBlock<kBlock>* x, int64_t blocks, F* tile) {
  // Only AVX-512 has the registers for these as well.
  F held[2 * kRows];
  F* sums = kWide ? held : tile;
  MX_UNROLL for (int i = 0; kWide && i < 2 * kRows; ++i) held[i] = tile[i];
  for (int64_t b = 0; b < blocks; ++b) {
    H dots[kRows][2];
    MX_UNROLL for (int step = 0; step < kBlock / 4; ++step) {
      I lanes[2];
      MX_UNROLL for (int v = 0; kWide && v < 2; ++v) {
        Prefetch(x[b].values[step / 2][step % 2] + v, sizeof *x);
      }
      MX_UNROLL for (int v = 0; v < 2; ++v)
          KeepInRegister(lanes[v] = x[b].values[step / 2][step % 2][v]);
      MX_UNROLL for (int r = 0; r < kRows; ++r) {
        const I weights = Splat(w.values[r][step % 2][b * (kBlock / 8) + step / 2]);
        MX_UNROLL for (int v = 0; v < 2; ++v) {
          dots[r][v] = (step == 0 ? x[b].start[v] : dots[r][v]) + DotPairs(weights, lanes[v]);
          KeepInRegister(dots[r][v]);
        }
      }
    }
    MX_UNROLL for (int r = 0; r < kRows; ++r) {
      MX_UNROLL for (int v = 0; v < 2; ++v) {
        const F dot = __builtin_convertvector(DotHalves(I(dots[r][v]), I(H{} + 1)), F);
        sums[2 * r + v] = Fma(dot * x[b].scales[v], Splat(w.scales[r][b]), sums[2 * r + v]);
      }
    }
  }
  MX_UNROLL for (int i = 0; kWide && i < 2 * kRows; ++i) tile[i] = held[i];
}

template <int kBlock>
class Nibbles {
 public:
  explicit Nibbles(const Product& p)
      : p_(p),
        row_blocks_(CeilDiv(p.depth(), kBlock)),
        panels_(CeilDiv(p.resident.rows, kPanel)),
        streamed_table_(MakeNibbleTable(p.streamed.packed().format.element, kOffset)),
        resident_table_(MakeNibbleTable(p.resident.packed().format.element)),
        resident_(copy_.Get<Block>(panels_ * RoundUp(row_blocks_, kBlocks))) {}

  bool Run(const Executor& executor) {
    ParallelFor(executor, panels_, [&](int64_t panel) {
      for (int64_t b = 0; b < row_blocks_; b += kBlocks) CopyPanel(panel, b);
    });
    const int64_t rows = p_.streamed.rows;
    const int64_t task_rows = Min(kTaskRows, RoundUp(CeilDiv(rows, 4 * executor.threads), kRows));
    const int64_t tasks_down = CeilDiv(rows, task_rows);
    ParallelFor(executor, tasks_down * CeilDiv(p_.resident.rows, kBlockRows), [&](int64_t task) {
      const int64_t row = task % tasks_down * task_rows, column = task / tasks_down * kBlockRows;
      RunTask(row, Min(task_rows, rows - row), column, Min(kBlockRows, p_.resident.rows - column));
    });
    return finite_;
  }

 private:
  using Block = ResidentBlock<kBlock>;
  static constexpr int64_t kBlocks = kDepth / kBlock;
  // Doubled, the smallest E8M0 scale is a normal number, which Intel's CPUs multiply faster.
  static constexpr float kScaleGain = 2;

  Block* BlocksAt(int64_t panel, int64_t first) const {
    return resident_ + first * panels_ + panel * kBlocks;
  }

  void CopyPanel(int64_t panel, int64_t first) const {
    const Matrix& m = p_.resident;
    const int64_t blocks = Min(kBlocks, row_blocks_ - first),
                  depth = Min(kDepth, m.depth - first * kBlock);
    // Codes past the depth stay zero, whatever the padding of a ragged block holds.
    alignas(64) float words[kPanel][kDepth / 8] = {}, scales[kPanel][kBlocks + kChunk] = {};
    for (int64_t r = 0; r < Min<int64_t>(kPanel, m.rows - panel * kPanel); ++r) {
      const int64_t block = m.stored_row(panel * kPanel + r) * row_blocks_ + first;
      auto* bytes = reinterpret_cast<uint8_t*>(words[r]);
      std::memcpy(bytes, m.packed().data + block * (kBlock / 2), CeilDiv(depth, 2));
      if (depth % 2) bytes[depth / 2] &= 0x0f;
      m.reader->ReadScales(m.packed(), block, blocks, kScaleGain, scales[r]);
    }
    alignas(64) float word_lanes[kDepth / 8][kPanel], scale_lanes[kBlocks][kPanel];
    Transpose(words[0], kDepth / 8, kPanel, kDepth / 8, word_lanes[0], kPanel);
    Transpose(scales[0], kBlocks + kChunk, kPanel, kBlocks, scale_lanes[0], kPanel);
    for (int64_t b = 0; b < blocks; ++b) {
      Block& block = BlocksAt(panel, first)[b];
      for (int v = 0; v < 2; ++v) {
        block.scales[v] = Load<F>(scale_lanes[b] + v * kLanes);
        block.start[v] = H{};
        for (int step = 0; step < kBlock / 4; ++step) {
          const I packed = Load<I>(word_lanes[b * (kBlock / 8) + step / 2] + v * kLanes);
          const I values = block.values[step / 2][step % 2][v] =
              resident_table_.Split(packed, step % 2);
          block.start[v] -= DotPairs(Splat(kOffset * 0x01010101), values);
        }
      }
    }
  }

  void DecodePanel(int64_t row, int64_t rows, int64_t first, int64_t blocks,
                   StreamedPanel& to) const {
    const Matrix& m = p_.streamed;
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t block = m.stored_row(row + r) * row_blocks_ + first,
                    words = blocks * (kBlock / 8);
      const uint8_t* from = m.packed().data + block * (kBlock / 2);
      for (int64_t i = 0; i < words; i += kLanes) {
        I packed = {};
        i + kLanes <= words ? std::memcpy(&packed, from + 4 * i, sizeof packed)
                            : std::memcpy(&packed, from + 4 * i, 4 * (words - i));
        MX_UNROLL for (int high = 0; high < 2; ++high)
            Store(to.values[r][high] + i, streamed_table_.Split(packed, high));
      }
      m.reader->ReadScales(m.packed(), block, blocks, kScaleGain, to.scales[r]);
    }
  }

  // What turns a row's sums into values: its element's step, its tensor scale and the gain.
  static auto RowFactors(const Matrix& m) {
    const double step = m.packed().format.element.value(1) / kScaleGain;
    const float* tensor_scale = m.packed().tensor_scale;
    return [=, &m](int64_t row) {
      return tensor_scale ? step * tensor_scale[m.stored_row(row)] : step;
    };
  }

  void RunTask(int64_t row, int64_t rows, int64_t column, int64_t columns) {
    constexpr int64_t kTile = kRows * kPanel;
    const int64_t panels = CeilDiv(columns, kPanel), size = CeilDiv(rows, kRows) * panels * kTile;
    thread_local Scratch scratch;
    float* sums = scratch.Get<float>(2 * size);
    std::memset(sums, 0, size * sizeof(float));
    StreamedPanel w = {};
    for (int64_t b = 0; b < row_blocks_; b += kBlocks) {
      const int64_t blocks = Min(kBlocks, row_blocks_ - b);
      for (int64_t r = 0; r < rows; r += kRows) {
        DecodePanel(row + r, Min<int64_t>(kRows, rows - r), b, blocks, w);
        p_.streamed.Prefetch(row + r + kRows, kRows, b * kBlock, kDepth);
        for (int64_t i = 0; i < panels; ++i) {
          F* tile = reinterpret_cast<F*>(sums + (r / kRows * panels + i) * kTile);
          RegisterTile(w, BlocksAt(column / kPanel + i, b), blocks, tile);
        }
      }
    }
    const auto streamed_factor = RowFactors(p_.streamed), resident_factor = RowFactors(p_.resident);
    double column_factors[kBlockRows] = {};
    for (int64_t c = 0; c < columns; ++c) column_factors[c] = resident_factor(column + c);
    float* results = sums + size;
    int32_t largest = 0;
    for (int64_t r = 0; r < rows; ++r) {
      const double factor = streamed_factor(row + r);
      for (int64_t i = 0; i < panels; ++i) {
        const float* from = sums + (r / kRows * panels + i) * kTile + r % kRows * kPanel;
        for (int j = 0; j < kPanel; ++j) {
          const float value = from[j] * factor * column_factors[i * kPanel + j];
          results[(r * panels + i) * kPanel + j] = value;
          largest = Max(largest, BitsOf(value) & kMagnitudeMask);
        }
      }
    }
    if (largest >= kExponentMask) finite_ = false;
    p_.Write(results, panels * kPanel, row, rows, column, columns);
  }

  const Product& p_;
  const int64_t row_blocks_, panels_;
  const NibbleTable streamed_table_, resident_table_;
  Scratch copy_;
  Block* const resident_;
  std::atomic<bool> finite_{true};
};

}  // namespace

bool NibbleGemm(const Product& p, const Executor& pool) {
  for (const Matrix* m : {&p.streamed, &p.resident}) {
    if (!m->reader || m->across() || !HasSmallNibbles(m->packed().format.element)) return false;
  }
  const int64_t block = p.streamed.packed().format.block_size;
  if (block != p.resident.packed().format.block_size) return false;
  const bool small =
      static_cast<double>(p.streamed.rows) * p.resident.rows * p.depth() < 16 * kTaskWork;
  const Executor& executor = small ? Executor() : pool;
  return block == 32 ? Nibbles<32>(p).Run(executor) : block == 16 && Nibbles<16>(p).Run(executor);
}
#endif

}  // namespace mx::MX_ISA
