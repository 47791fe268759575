// Cuts work into tasks for a thread pool.
#pragma once

#include "kernel.h"
#include "team.h"

namespace jaxquant {

// `batch` products that lie one after another, of which `first` is the first.
void MultiplyAll(const Kernel& kernel, const Problem& first, int64_t batch, const Pool& pool);

void QuantizeAll(const float* x, int64_t rows, int64_t length, int8_t* codes, float* scales,
                 const Pool& pool);

}  // namespace jaxquant
