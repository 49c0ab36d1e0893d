// Cutting a block conversion into tiles, and moving a tile between its dense array and a buffer
// that has the block axis last.
#pragma once

#include "kernels/dense.h"

namespace mx::MX_ISA {

// The values that make a task worth handing to another thread.
constexpr int64_t kTaskSize = 1 << 16;

// Part of the packed array. `width` is whole blocks, of which `length` values are not padding.
// Its buffer is [rows, width], with no gaps.
struct Tile {
  int64_t row, rows, column, width, length;

  int64_t size() const { return rows * width; }
};

// Prefetches runs of memory a little at a time. Loading overlaps with arithmetic only if every
// stage of a kernel takes steps in proportion to its time: a burst waits for the memory.
struct ReadAhead {
  const void* data;
  int64_t start, run_bytes, stride, value_bytes, offset = 0;

  template <int kValues, int kLocality = kWide ? 3 : 2>
  MX_INLINE void Step() {
    MX_UNROLL for (int i = 0; i < kValues; i += 16)
        Prefetch<kLocality>(data, start + offset + 4 * i);
    if (__builtin_expect((offset += kValues * value_bytes) >= run_bytes, 0)) {
      offset = 0;
      start += stride;
    }
  }
};

class Tiling {
 public:
  // The dense array is [outer, q.length, inner]. No tile splits a group of `block_rows` rows or
  // crosses a multiple of `plane_rows`.
  Tiling(const Packed& q, int64_t inner, int64_t block_rows, int64_t plane_rows);

  int64_t tasks() const { return CeilDiv(tiles_, tiles_per_task_); }

  // The floats that a tile's buffer needs.
  int64_t capacity() const { return tile_rows_ * tile_width_ + kSlack; }

  template <class Body>
  void ForEachTile(int64_t task, Body body) const {
    const int64_t last = Min(tiles_, (task + 1) * tiles_per_task_);
    // Tiles are counted off, since dividing for each would take a tenth of the time on Skylake.
    int64_t i = task * tiles_per_task_;
    int64_t across = i % tiles_across_, down = i / tiles_across_ % tiles_down_;
    for (int64_t plane = i / tiles_across_ / tiles_down_; i < last; ++i) {
      body(At(plane, down, across));
      if (++across == tiles_across_) across = 0, ++down;
      if (down == tiles_down_) down = 0, ++plane;
    }
  }

  // Returns the tile's values, padded with zeros: in `buffer`, or where they are if that will do.
  const float* Gather(const Dense& x, const Tile& tile, float* buffer) const;
  void Scatter(const float* buffer, const Tile& tile, const Dense& y) const;

  // The values of a tile that follows.
  ReadAhead Upcoming(const Dense& x, const Tile& tile) const;

 private:
  Tile At(int64_t plane, int64_t down, int64_t across) const;
  int64_t DenseOffset(const Tile& tile) const;
  bool IsContiguous(const Tile& tile) const;

  int64_t rows_, length_, padded_, inner_, plane_rows_;
  int64_t tile_rows_, tile_width_, tiles_down_, tiles_across_, tiles_, tiles_per_task_;
};

}  // namespace mx::MX_ISA
