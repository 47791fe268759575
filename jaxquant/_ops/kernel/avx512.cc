#include "avx512.h"

#include "driver.h"
#include "without_vnni.h"

namespace jaxquant {

const Kernel kAvx512 = kForIntegers<WithoutVnni<Avx512>>;

}  // namespace jaxquant
