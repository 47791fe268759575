#include "avx512_vnni.h"

#include "driver.h"

namespace jaxquant {

const Kernel kAvx512Vnni{Prepare<Avx512Vnni>, Multiply<Avx512Vnni>};

}  // namespace jaxquant
