#include "avx512.h"
#include "driver.h"
#include "with_vnni.h"

namespace jaxquant {

const Kernel kAvx512Vnni = kForIntegers<WithVnni<Avx512>>;

}  // namespace jaxquant
