#include "kernels/dense.h"

#include "kernels/codec.h"

namespace mx::MX_ISA {
namespace {

template <class Unit, class Widen>
MX_INLINE void ReadWith(const void* data, int64_t start, int64_t count, float* to, Widen widen) {
  const Unit* from = static_cast<const Unit*>(data) + start;
  const int64_t whole = count / kChunk * kChunk;
  for (int64_t i = 0; i < whole; i += kChunk) {
    MX_UNROLL for (int j = 0; j < kChunk; j += kLanes) Store(to + i + j, widen(from + i + j));
  }
  if (whole == count) return;
  Unit tail[kChunk] = {};
  std::memcpy(tail, from + whole, (count - whole) * sizeof(Unit));
  MX_UNROLL for (int j = 0; j < kChunk; j += kLanes) Store(to + whole + j, widen(tail + j));
}

template <class Unit, class Narrow>
MX_INLINE void WriteWith(const float* from, int64_t count, void* data, int64_t start,
                         Narrow narrow) {
  Unit* to = static_cast<Unit*>(data) + start;
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    if (kWide) Prefetch(to, i * sizeof(Unit) + 2048);  // Stores would wait for each line in turn.
    narrow(Load<F>(from + i), to + i);
  }
  if (whole == count) return;
  Unit tail[kLanes];
  narrow(Load<F>(from + whole), tail);
  std::memcpy(to + whole, tail, (count - whole) * sizeof(Unit));
}

MX_INLINE U CanonicalBits(F x) { return U(Magnitude(x) > kExponentMask ? Splat(kQuietNan) : I(x)); }

}  // namespace

void ReadDense(const Dense& x, int64_t start, int64_t count, float* to) {
  const Element e = x.element;
  if (e.bits == 32) {
    ReadWith<float>(x.data, start, count, to, [](auto* p) { return Load<F>(p); });
  } else if (e.bits <= 8) {
    ReadWith<uint8_t>(x.data, start, count, to,
                      [e](auto* p) { return DecodeFloats(LoadU8(p), e); });
  } else if (e.bias == kBf16.bias) {
    ReadWith<uint16_t>(x.data, start, count, to, [](auto* p) { return U(LoadU16(p)) << 16; });
  } else {
    ReadWith<uint16_t>(x.data, start, count, to,
                       [](auto* p) { return DecodeFloats(LoadU16(p), kF16); });
  }
}

const float* ViewDense(const Dense& x, int64_t size, int64_t start, int64_t count, float* buffer) {
  if (x.element.bits == 32 && start + count + kSlack <= size) {
    return static_cast<const float*>(x.data) + start;
  }
  ReadDense(x, start, count, buffer);
  return buffer;
}

void WriteDense(const float* from, int64_t count, const Dense& y, int64_t start) {
  if (y.element.bits == 32) {
    WriteWith<float>(from, count, y.data, start, [](F x, auto* p) { Store(p, CanonicalBits(x)); });
  } else if (y.element.bias == kBf16.bias) {
    WriteWith<uint16_t>(from, count, y.data, start, [](F x, auto* p) {
      const U bits = CanonicalBits(x);
      StoreU16(p, I((bits + 0x7fff + ((bits >> 16) & 1)) >> 16));
    });
  } else {
    const Encoder half(kF16, /*saturate=*/false);
    WriteWith<uint16_t>(from, count, y.data, start, [&](F x, auto* p) {
      StoreU16(p, half.NonFinite(x, half.Signed(half.Nearest(Magnitude(x)), I(x) >> 31)));
    });
  }
}

void Transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
               int64_t to_stride) {
  constexpr int kEdge = kTransposeEdge;
  const int64_t whole_rows = rows / kEdge * kEdge, whole_columns = columns / kEdge * kEdge;
  // Sixteen rows at a time fill whole cache lines of the result.
  for (int64_t first = 0; first < whole_rows; first += 16) {
    for (int64_t c = 0; c < whole_columns; c += kEdge) {
      for (int64_t r = first; r < Min<int64_t>(first + 16, whole_rows); r += kEdge) {
        TransposeBlock(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
      }
    }
  }
  for (int64_t r = whole_columns == columns ? whole_rows : 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c) {
      to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
}

void RandomBits(const Noise& noise, int64_t start, int64_t count, uint32_t* to) {
  U lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  const int64_t period = noise.counter.size();
  const uint32_t step = static_cast<uint32_t>(noise.counter.strides.back()) * kGolden;
  while (count > 0) {
    const uint32_t offset = noise.seeds[start / period * 2];
    const uint32_t stream = noise.seeds[start / period * 2 + 1];
    const int64_t part = Min(count, period - start % period);
    ForEachRun(noise.counter, start % period, part, [=](int64_t at, int64_t length, int64_t first) {
      U spread = (offset + static_cast<uint32_t>(first)) * kGolden + lane * step;
      for (int64_t i = 0; i < length; i += kLanes, spread += kLanes * step) {
        Store(to + at + i, Hash(spread, U{} + stream));
      }
    });
    start += part;
    count -= part;
    to += part;
  }
}

}  // namespace mx::MX_ISA
