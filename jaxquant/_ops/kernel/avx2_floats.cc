#include "avx2.h"
#include "driver.h"

namespace jaxquant {

const Kernel kAvx2Floats = kForFloats<Avx2>;

}  // namespace jaxquant
