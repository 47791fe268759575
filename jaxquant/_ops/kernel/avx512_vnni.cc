#include "avx512.h"
#include "driver.h"
#include "with_vnni.h"

namespace jaxquant {

const Kernel kAvx512Vnni{Prepare<WithVnni<Avx512>>, Multiply<WithVnni<Avx512>>};

}  // namespace jaxquant
