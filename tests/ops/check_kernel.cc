// Compares the kernel named by RUN with plain loops, on buffers of the exact size.
#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>

#include "kernel.h"

using namespace jaxquant;

alignas(64) static char scratch[kScratchBytes];

template <class X, class Sum>
int CountWrong(int64_t m, int64_t k, int64_t n, bool transposed, bool biased) {
  static std::mt19937 random;
  std::vector<X> x(m * k);
  std::vector<uint8_t> w(k * n);
  std::vector<Sum> out(m * n);
  // Floats are kept small, so that their sums are exact too.
  for (X& value : x) value = static_cast<int8_t>(random()) / (sizeof(X) == 1 ? 1 : 8);
  for (uint8_t& code : w) code = random();
  const Problem p{x.data(), w.data(), out.data(), m, k, n, k, sizeof(X) == 1, transposed, biased};
  for (int64_t col = 0; col < n; col += kMaxPanelCols) {
    RUN(p, {0, m, col, std::min(kMaxPanelCols, n - col)}, scratch);
  }
  int wrong = 0;
  for (int64_t i = 0; i < m * n; ++i) {
    int64_t sum = 0;
    for (int64_t j = 0; j < k; ++j) {
      const uint8_t code = transposed ? w[i % n * k + j] : w[j * n + i % n];
      sum += static_cast<int>(x[i / n * k + j]) * (biased ? code - 128 : static_cast<int8_t>(code));
    }
    wrong += out[i] != sum;
  }
  return wrong;
}

int main() {
  int wrong = 0, products = 0;
  for (int m : {1, 2, 3, 4, 5, 13}) {
    for (int k : {1, 7, 64, 67, 259, 1031}) {
      for (int n : {1, 17, 64, 131, 261}) {
        for (int variant = 0; variant < 4; ++variant, products += 2) {
          wrong += CountWrong<float, float>(m, k, n, variant & 1, variant & 2);
          wrong += CountWrong<int8_t, int32_t>(m, k, n, variant & 1, variant & 2);
        }
      }
    }
  }
  std::printf("%d wrong sums in %d products\n", wrong, products);
}
