// Splits a batched product into single ones, and picks the kernel for each.
#include <optional>

#include "kernels/kernels.h"
#include "kernels/product.h"

namespace mx::MX_ISA {
namespace {

// The resident rows that are copied at a time, which bounds the memory of the copy.
constexpr int64_t kSlabRows = 512;

// Packed weights are streamed, unless they are so few that the dense side is the larger job.
bool StreamsFirst(const Factor& a, const Factor& b) {
  const auto claim = [](const Factor& f) { return f.rows * (f.is_packed && f.rows >= 48 ? 2 : 1); };
  return claim(a) > claim(b) || (claim(a) == claim(b) && !b.is_packed);
}

void Multiply(const Product& whole, const Executor& executor) {
  const int64_t rows = whole.resident.rows;
  if (rows <= (whole.streamed.across() ? kFewRows / 2 : kFewRows)) {
    return (whole.streamed.across() ? FewRowsAcross : FewRowsAlong)(whole, executor);
  }
  const int64_t slab_rows = RoundUp(CeilDiv(rows, CeilDiv(rows, kSlabRows)), kChunk);
  for (int64_t first = 0; first < rows; first += slab_rows) {
    Product slab = whole;
    slab.resident.first_row = first;
    slab.resident.rows = Min(slab_rows, rows - first);
    slab.y = &whole.at(0, first);
    if (!NibbleGemm(slab, executor)) Gemm(slab, executor);
  }
}

}  // namespace

void Matmul(const MatmulProblem& p, const Executor& executor) {
  std::optional<PackedReader> a_reader, b_reader;
  if (p.a.is_packed) a_reader.emplace(p.a.packed.format);
  if (p.b.is_packed) b_reader.emplace(p.b.packed.format);
  const auto product = [&](int64_t i) {
    const Matrix a{&p.a, a_reader ? &*a_reader : nullptr, p.a.batch.at(i), 0, p.a.rows, p.depth};
    const Matrix b{&p.b, b_reader ? &*b_reader : nullptr, p.b.batch.at(i), 0, p.b.rows, p.depth};
    float* y = p.y + i * a.rows * b.rows;
    return StreamsFirst(p.a, p.b) ? Product{a, b, y, b.rows, 1} : Product{b, a, y, 1, b.rows};
  };

  // Small products go to the threads whole. Each thread then copies a resident side of its own,
  // so large ones are shared instead.
  const int64_t batch = p.a.batch.size();
  const double work = static_cast<double>(p.a.rows) * p.b.rows * p.depth;
  const bool too_few = batch < executor.threads && work >= kTaskWork * executor.threads;
  if (batch == 1 || too_few || work > 64 * kTaskWork) {
    for (int64_t i = 0; i < batch; ++i) Multiply(product(i), executor);
    return;
  }
  const int64_t per_task = CeilDiv(kTaskWork, static_cast<int64_t>(work));
  ParallelFor(executor, CeilDiv(batch, per_task), [&](int64_t task) {
    for (int64_t i = task * per_task; i < Min(batch, (task + 1) * per_task); ++i) {
      Multiply(product(i), Executor());
    }
  });
}

}  // namespace mx::MX_ISA
