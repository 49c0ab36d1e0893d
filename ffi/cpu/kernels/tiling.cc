#include "kernels/tiling.h"

namespace mx::MX_ISA {
namespace {

// With the block axis last, a tile stays in the first-level cache through all stages.
constexpr int64_t kTileSize = 2048;
// Otherwise a tile is transposed, and must span whole cache lines of both arrays.
constexpr int64_t kTransposedRows = 256, kTransposedWidth = 128;
// The dense rows that are transposed together: a cache line of the buffer's floats.
constexpr int64_t kStrip = 16;

}  // namespace

Tiling::Tiling(const Packed& q, int64_t inner, int64_t block_rows, int64_t plane_rows)
    : rows_(q.rows),
      length_(q.length),
      padded_(q.row_blocks * q.format.block_size),
      inner_(inner),
      plane_rows_(plane_rows) {
  const int64_t rows = inner == 1 ? block_rows : Min(plane_rows, kTransposedRows);
  const int64_t size = Max(kTileSize, inner == 1 ? 0 : rows * kTransposedWidth);
  tile_width_ = Min(padded_, RoundUp(CeilDiv(size, Max(rows, block_rows)), q.format.block_size));
  tile_rows_ = Min(plane_rows, RoundUp(Max(rows, size / tile_width_), block_rows));
  tiles_down_ = CeilDiv(plane_rows, tile_rows_);
  tiles_across_ = CeilDiv(padded_, tile_width_);
  tiles_ = rows_ / plane_rows * tiles_down_ * tiles_across_;
  // Transposed tiles that lie side by side share cache lines of the packed array.
  tiles_per_task_ = CeilDiv(inner == 1 ? kTaskSize : 8 * kTaskSize, tile_rows_ * tile_width_);
}

Tile Tiling::At(int64_t plane, int64_t down, int64_t across) const {
  const int64_t row = down * tile_rows_, column = across * tile_width_;
  return {plane * plane_rows_ + row, Min(tile_rows_, plane_rows_ - row), column,
          Min(tile_width_, padded_ - column), Min(tile_width_, length_ - column)};
}

int64_t Tiling::DenseOffset(const Tile& tile) const {
  if (inner_ == 1) return tile.row * length_ + tile.column;
  return (tile.row / inner_ * length_ + tile.column) * inner_ + tile.row % inner_;
}

bool Tiling::IsContiguous(const Tile& tile) const {
  return inner_ == 1 && tile.length == tile.width && (tile.rows == 1 || tile.width == length_);
}

ReadAhead Tiling::Upcoming(const Dense& x, const Tile& tile) const {
  const int64_t bytes = x.element.bits / 8, start = DenseOffset(tile) * bytes;
  const int64_t run = (inner_ == 1 ? tile.length : tile.rows) * bytes;
  const int64_t stride = (inner_ == 1 ? length_ : inner_) * bytes;
  // A transposed tile is large enough to hide the memory's latency. Of the others, it takes
  // one or two.
  const int64_t ahead = inner_ > 1 ? tile.length * stride : (kWide ? 1 : 2) * tile.rows * run;
  if (inner_ == 1 && tile.rows == 1) return {x.data, start + ahead, INT64_MAX, 0, bytes};
  return {x.data, start + (inner_ == 1 && tiles_across_ > 1 ? run : ahead), run, stride, bytes};
}

const float* Tiling::Gather(const Dense& x, const Tile& tile, float* buffer) const {
  const int64_t start = DenseOffset(tile);
  if (IsContiguous(tile)) return ViewDense(x, rows_ * length_, start, tile.size(), buffer);
  if (inner_ == 1) {
    for (int64_t r = 0; r < tile.rows; ++r) {
      ReadDense(x, start + r * length_, tile.length, buffer + r * tile.width);
    }
  } else {
    alignas(64) float strip[kStrip][kTransposedRows + kLanes];
    for (int64_t r = 0; r < tile.rows; r += kTransposedRows) {
      const int64_t rows = Min(kTransposedRows, tile.rows - r);
      for (int64_t c = 0; c < tile.length; c += kStrip) {
        const int64_t columns = Min(kStrip, tile.length - c);
        for (int64_t i = 0; i < columns; ++i)
          ReadDense(x, start + (c + i) * inner_ + r, rows, strip[i]);
        Transpose(strip[0], kTransposedRows + kLanes, columns, rows, buffer + r * tile.width + c,
                  tile.width);
      }
    }
  }
  for (int64_t r = 0; tile.length < tile.width && r < tile.rows; ++r) {
    std::memset(buffer + r * tile.width + tile.length, 0,
                (tile.width - tile.length) * sizeof(float));
  }
  return buffer;
}

void Tiling::Scatter(const float* buffer, const Tile& tile, const Dense& y) const {
  const int64_t start = DenseOffset(tile);
  if (IsContiguous(tile)) return WriteDense(buffer, tile.size(), y, start);
  if (inner_ == 1) {
    for (int64_t r = 0; r < tile.rows; ++r) {
      WriteDense(buffer + r * tile.width, tile.length, y, start + r * length_);
    }
    return;
  }
  alignas(64) float strip[kStrip][kTransposedRows + kLanes] = {};
  for (int64_t r = 0; r < tile.rows; r += kTransposedRows) {
    const int64_t rows = Min(kTransposedRows, tile.rows - r);
    for (int64_t c = 0; c < tile.length; c += kStrip) {
      const int64_t columns = Min(kStrip, tile.length - c);
      Transpose(buffer + r * tile.width + c, tile.width, rows, columns, strip[0],
                kTransposedRows + kLanes);
      for (int64_t i = 0; i < columns; ++i)
        WriteDense(strip[i], rows, y, start + (c + i) * inner_ + r);
    }
  }
}

}  // namespace mx::MX_ISA
