// The integer products of an x86 CPU that has no VNNI, for vectors of either width.
#pragma once

#include "arithmetic.h"

namespace jaxquant {
namespace {

template <class Vectors>
struct WithoutVnni : Vectors {
  using Ints = typename Vectors::Ints;
  static constexpr bool kUnsignedCodes = true, kSaturates = true;
  static constexpr Ints kOnes = 0x00010001 + Ints{};

  // Codes are widened to 16 bits, the even ones and the odd ones. vpmaddubsw would take bytes,
  // but it saturates at the extreme codes.
  static constexpr int kPlanes = 2;
  static JQ_INLINE Ints Plane(Ints quads, int p) {
    typedef uint16_t Pairs __attribute__((vector_size(sizeof(Ints))));
    return p == 0 ? quads & 0x00ff00ff : (Ints)((Pairs)quads >> 8);
  }
  static JQ_INLINE uint32_t Pack(const int8_t* quad, int p) {
    const uint32_t pair = Load<uint32_t>(quad) >> 8 * p & 0x00ff00ff;
    return pair | (pair & 0x00800080) * 0x1fe;  // Extends both signs.
  }
  static JQ_INLINE Ints Mac(Ints sum, Ints w, Ints x) {
    // As intrinsics, GCC hoists the products above the additions and spills the sums.
    Ints product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "vm"(x));
    return sum;
  }

  // Three instructions for Mac's four; see split.h.
  static JQ_INLINE Ints MacSaturating(Ints sum, Ints w, Ints x) {
    Ints product;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(product)
        : "v"(w), "v"(x), "m"(kOnes));
    return sum;
  }

  // GCC would otherwise load it for each use, and make loads the limit of AddPairs.
  static JQ_INLINE Ints LoadOnce(const void* from) {
    Ints value = Load<Ints>(from);
    asm("" : "+v"(value));
    return value;
  }

  // Two steps of MacSaturating with one widening, for V vectors of the weight.
  template <int V>
  static JQ_INLINE void AddPairs(Ints sums[V], const Ints w[2][V], Ints x0, Ints x1) {
    Ints a, b;
    if constexpr (V == 2 && Vectors::kTileVecs == 2) {
      // In the order and the few registers that suit Zen 3.
      asm("vpmaddubsw %3, %6, %2\n\tvpmaddubsw %5, %8, %4\n\t"
          "vpmaddubsw %3, %7, %3\n\tvpmaddubsw %5, %9, %5\n\t"
          "vpaddw %4, %2, %2\n\tvpaddw %5, %3, %3\n\t"
          "vpmaddwd %10, %2, %2\n\tvpmaddwd %10, %3, %3\n\t"
          "vpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
          : "+v"(sums[0]), "+v"(sums[1]), "=&v"(a), "+v"(x0), "=&v"(b), "+v"(x1)
          : "v"(w[0][0]), "v"(w[0][1]), "v"(w[1][0]), "v"(w[1][1]), "m"(kOnes));
    } else {
      JQ_UNROLL for (int j = 0; j < V; ++j) {
        asm("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\t"
            "vpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sums[j]), "=&v"(a), "=&v"(b)
            : "v"(w[0][j]), "v"(x0), "v"(w[1][j]), "v"(x1), "v"(kOnes));
      }
    }
  }

  // The same for sums that lie in memory.
  static JQ_INLINE void AddPairsInPlace(Ints sums[4], const Ints w[2][4], Ints x0, Ints x1) {
    JQ_UNROLL for (int j = 0; j < 4; j += 2) {
      Ints a, b, c, d;
      asm("vpmaddubsw %10, %6, %2\n\tvpmaddubsw %11, %8, %3\n\t"
          "vpmaddubsw %10, %7, %4\n\tvpmaddubsw %11, %9, %5\n\t"
          "vpaddw %3, %2, %2\n\tvpaddw %5, %4, %4\n\t"
          "vpmaddwd %12, %2, %2\n\tvpmaddwd %12, %4, %4\n\t"
          "vpaddd %0, %2, %2\n\tvpaddd %1, %4, %4\n\tvmovaps %2, %0\n\tvmovaps %4, %1"
          : "+m"(sums[j]), "+m"(sums[j + 1]), "=&v"(a), "=&v"(b), "=&v"(c), "=&v"(d)
          : "v"(w[0][j]), "v"(w[0][j + 1]), "v"(w[1][j]), "v"(w[1][j + 1]), "v"(x0), "v"(x1),
            "m"(kOnes));
    }
  }

  // Bytes of at most 30 cannot saturate. A lane holds two 16-bit sums, which may wrap on the way.
  static JQ_INLINE uint32_t StartSmall(int low, int high) {
    return (low & 0xffff) | static_cast<uint32_t>(high) << 16;
  }
  static JQ_INLINE Ints MacSmall(Ints sum, Ints w, Ints x) {
    Ints product;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "v"(x));
    return sum;
  }
  static JQ_INLINE Ints FinishSmall(Ints sum) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sum) : "m"(kOnes));
    return sum;
  }
};

}  // namespace
}  // namespace jaxquant
