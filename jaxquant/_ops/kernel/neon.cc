#include "neon.h"

#include "driver.h"

namespace jaxquant {

const Kernel kNeon = kForIntegers<Neon>;

}  // namespace jaxquant
