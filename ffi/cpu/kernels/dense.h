// Runs of a dense array to and from f32, and the random bits that go with them.
#pragma once

#include "problems.h"
#include "simd/simd.h"

namespace mx::MX_ISA {

// Working buffers are this many elements longer than their contents, so that loops need no tails.
constexpr int64_t kSlack = kChunk * kLanes;

// Widens x[start, start + count). It writes zeros after them, up to a whole number of chunks.
void ReadDense(const Dense& x, int64_t start, int64_t count, float* to);

// Like ReadDense, but returns the array's own memory where that is f32 and kSlack more values
// follow. `size` is that of the whole array.
const float* ViewDense(const Dense& x, int64_t size, int64_t start, int64_t count, float* buffer);

// Rounds values into the wide array `y`. Every NaN becomes the positive quiet one.
void WriteDense(const float* from, int64_t count, const Dense& y, int64_t start);

// to[column][row] = from[row][column]
void Transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
               int64_t to_stride);

// The random bits of counters, which come multiplied by kGolden so that callers can step by adding.
constexpr uint32_t kGolden = 0x9e3779b9;
MX_INLINE U Hash(U spread, U stream) {
  U x = (spread ^ (spread >> 15)) + stream;
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

// The random bits of positions [start, start + count). It may write a vector more.
void RandomBits(const Noise& noise, int64_t start, int64_t count, uint32_t* to);

// Cuts positions [start, start + count) into runs along the last axis of `map`, and calls
// body(offset from start, length, mapped value of the first position) for each.
template <class Body>
MX_INLINE void ForEachRun(const IndexMap& map, int64_t start, int64_t count, Body body) {
  const size_t rank = map.shape.size();
  const int64_t width = map.shape[rank - 1], height = rank > 1 ? map.shape[rank - 2] : 1;
  const int64_t step = map.strides[rank - 1], row_step = rank > 1 ? map.strides[rank - 2] : 0;
  for (int64_t done = 0; done < count;) {
    int64_t column = (start + done) % width, row = (start + done) / width % height;
    for (int64_t base = map.at(start + done - column); row < height && done < count; ++row) {
      const int64_t length = Min(width - column, count - done);
      body(done, length, base + column * step);
      done += length;
      base += row_step;
      column = 0;
    }
  }
}

}  // namespace mx::MX_ISA
