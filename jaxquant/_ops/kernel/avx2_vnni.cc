#include "avx2.h"
#include "driver.h"
#include "with_vnni.h"

namespace jaxquant {

const Kernel kAvx2Vnni{Prepare<WithVnni<Avx2>>, Multiply<WithVnni<Avx2>>};

}  // namespace jaxquant
