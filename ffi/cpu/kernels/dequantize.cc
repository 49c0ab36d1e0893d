// Packed blocks to a dense array.
#include "kernels/kernels.h"
#include "kernels/reader.h"
#include "kernels/tiling.h"

namespace mx::MX_ISA {

void Dequantize(const DequantizeProblem& p, const Executor& executor) {
  const Tiling tiling(p.q, p.inner, 1, p.inner == 1 ? p.q.rows : p.inner);
  const PackedReader reader(p.q.format);
  ParallelForApart(executor, tiling.tasks(), [&](int64_t task) {
    thread_local Scratch scratch;
    float* values = scratch.Get<float>(tiling.capacity());
    tiling.ForEachTile(task, [&](const Tile& tile) {
      reader.Read(p.q, tile.row, tile.rows, tile.column, tile.width, values, tile.width);
      tiling.Scatter(values, tile, p.y);
    });
  });
}

}  // namespace mx::MX_ISA
