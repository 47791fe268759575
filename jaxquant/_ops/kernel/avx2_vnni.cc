#include "avx2.h"
#include "driver.h"
#include "with_vnni.h"

namespace jaxquant {

const Kernel kAvx2Vnni = kForIntegers<WithVnni<Avx2>>;

}  // namespace jaxquant
