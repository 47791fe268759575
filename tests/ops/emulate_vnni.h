// Intel's definition of vpdpbusd, for vectors of either width.
#include <cstdint>

template <class Ints>
__attribute__((no_sanitize("address", "undefined"))) Ints EmulatedDpbusd(Ints sums, Ints w,
                                                                         Ints x) {
  for (unsigned i = 0; i < sizeof sums; ++i) {
    sums[i / 4] += uint8_t(w[i / 4] >> i % 4 * 8) * int8_t(x[i / 4] >> i % 4 * 8);
  }
  return sums;
}
