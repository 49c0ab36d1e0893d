// Quantization along a leading axis, without transposing the values.
#pragma once

#include "problems.h"

namespace mx::MX_ISA {

// Returns false, having done nothing, if the problem needs the general kernel.
bool QuantizeColumns(const QuantizeProblem& p, const Executor& executor);

}  // namespace mx::MX_ISA
