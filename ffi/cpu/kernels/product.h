// One matrix product, as the matmul kernels see it.
//
// The streamed side, usually the weights, is decoded a little at a time and never held whole.
// The resident side, usually the activations, is copied once into the layout that a kernel wants.
#pragma once

#include "kernels/dense.h"
#include "kernels/reader.h"

namespace mx::MX_ISA {

// `rows` rows, from `first_row` on, of one matrix of a factor.
struct Matrix {
  const Factor* factor;
  const PackedReader* reader;  // Null if dense.
  int64_t index, first_row, rows, depth;

  bool across() const { return factor->across; }
  bool is_f32() const { return !reader && factor->dense.element.bits == 32; }
  const Packed& packed() const { return factor->packed; }

  // Unless `across`, where row `row` is in the whole array.
  int64_t stored_row(int64_t row) const { return index * factor->rows + first_row + row; }

  // Unless `across`, where the values from (row, k) on are in an array of f32.
  const float* floats(int64_t row, int64_t k) const {
    return static_cast<const float*>(factor->dense.data) + stored_row(row) * depth + k;
  }

  // Rows [row, row + rows) and depths [k, k + count) as floats, in stored order: [rows, count], or
  // [count, rows] if `across`. The inner start is a multiple of kChunk, and each inner run is
  // followed by unspecified values up to a whole chunk.
  void Read(int64_t row, int64_t rows, int64_t k, int64_t count, float* to, int64_t stride) const;

  // The same as [rows, count] whatever the stored order.
  void ReadRows(int64_t row, int64_t rows, int64_t k, int64_t count, float* to,
                int64_t stride) const;

  // Unless `across`, one such run with zeros after it: in `buffer`, or where it is if that will do.
  const float* ViewRow(int64_t row, int64_t k, int64_t count, float* buffer) const;

  // Starts loading what Read would, as far as it lies within the matrix.
  void Prefetch(int64_t row, int64_t rows, int64_t k, int64_t count) const;
  // The same for a packed matrix's scales alone.
  void PrefetchScales(int64_t row, int64_t rows, int64_t k, int64_t count) const;
};

struct Product {
  Matrix streamed, resident;
  float* y;
  int64_t streamed_stride, resident_stride;  // Of y. One of them is 1.

  int64_t depth() const { return streamed.depth; }

  float& at(int64_t streamed_row, int64_t resident_row) const {
    return y[streamed_row * streamed_stride + resident_row * resident_stride];
  }

  // Writes results that are laid out [streamed rows, resident rows].
  void Write(const float* tile, int64_t stride, int64_t row, int64_t rows, int64_t column,
             int64_t columns) const;
};

// The multiply-adds that make a task worth handing to another thread.
constexpr int64_t kTaskWork = 1 << 18;

// With few resident rows, speed is that of decoding, and each weight is used as it is decoded.
constexpr int64_t kFewRows = 8;
void FewRowsAlong(const Product& product, const Executor& executor);
void FewRowsAcross(const Product& product, const Executor& executor);

void Gemm(const Product& product, const Executor& executor);

// Two 4-bit operands, summed in integers within each block. Returns false, leaving the result
// unspecified, if it does not apply or a result is not finite.
bool NibbleGemm(const Product& product, const Executor& executor);

}  // namespace mx::MX_ISA
