#include "avx2.h"

#include "driver.h"
#include "without_vnni.h"

namespace jaxquant {

const Kernel kAvx2 = kForIntegers<WithoutVnni<Avx2>>;

}  // namespace jaxquant
