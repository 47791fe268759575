#include "driver.h"
#include "neon.h"

namespace jaxquant {

const Kernel kNeonFloats = kForFloats<Neon>;

}  // namespace jaxquant
