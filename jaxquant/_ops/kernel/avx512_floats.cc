#include "avx512.h"
#include "driver.h"

namespace jaxquant {

const Kernel kAvx512Floats = kForFloats<Avx512>;

}  // namespace jaxquant
