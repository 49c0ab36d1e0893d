// MXFP4 decoded by lookup alone, with no multiplication.
#pragma once

#include "kernels/chunk_decoders.h"

#ifdef MX_HAS_BF16_LOOKUP
namespace mx::MX_ISA {

// Every E2M1 value times every E8M0 scale. They are all exact in bf16, overflow and NaN included.
class Mxfp4Table {
 public:
  static bool Serves(const Format& format) {
    return format.element == kE2M1 && format.block_size == kChunk &&
           format.scale == ScaleType::kE8M0;
  }

  // Call it only inside a task, where subnormals are not flushed: the first call builds the table.
  static const Mxfp4Table& Get() {
    static const Mxfp4Table table;
    return table;
  }

  // Block `block` of the run that starts at `data` and `scales`.
  MX_INLINE void Decode(const uint8_t* data, const uint8_t* scales, int64_t block,
                        float* to) const {
    const auto values = Bf16Chunk::InOrder(data + block * (kChunk / 2), bytes_[scales[block]]);
    MX_UNROLL for (int j = 0; j < kChunkVectors; ++j) Store(to + j * kLanes, values[j]);
  }

  MX_INLINE Bf16Chunk Permuted(const uint8_t* data, const uint8_t* scales, int64_t block) const {
    return Bf16Chunk::Permuted(data + block * (kChunk / 2), bytes_[scales[block]]);
  }

 private:
  Mxfp4Table() {
    const ValueTable elements(kE2M1);
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) {
        const int32_t bits = BitsOf(elements.values[code] * DecodeE8M0(Splat(scale))[0]);
        for (int i = 0; i < 2; ++i) bytes_[scale][i][code] = bits >> (16 + 8 * i);
      }
    }
  }

  alignas(64) uint8_t bytes_[256][2][16];
};

}  // namespace mx::MX_ISA
#endif
