// Stands in for amx.h's instructions, by Intel's definitions. Sanitizers cannot see what the real
// ones read and write.
#include <cassert>
#include <cstdint>
#include <cstring>

struct Amx {
  static inline thread_local struct {
    int rows;  // None until it is configured
    uint8_t bytes[16][64];
  } registers[8];

  template <class Shapes>
  static void Configure(const Shapes& shapes) {
    static_assert(sizeof shapes == 64);
    for (int i = 0; i < 8; ++i) {
      assert(shapes.palette == 1 && shapes.bytes[i] == 64 && shapes.rows[i] <= 16);
      registers[i] = {shapes.rows[i]};
    }
  }
  static void Release() { std::memset(registers, 0, sizeof registers); }

  template <int kTo>
  static void Zero() {
    registers[kTo] = {Rows(kTo)};
  }
  template <int kTo>
  static void Load(const void* from, int64_t stride) {
    for (int i = 0; i < Rows(kTo); ++i) {
      std::memcpy(registers[kTo].bytes[i], static_cast<const char*>(from) + i * stride, 64);
    }
  }
  template <int kFrom>
  static void Store(void* to, int64_t stride) {
    for (int i = 0; i < Rows(kFrom); ++i) {
      std::memcpy(static_cast<char*>(to) + i * stride, registers[kFrom].bytes[i], 64);
    }
  }
  template <int kSums, int kRows, int kQuads, class RowByte = int8_t, class QuadByte = uint8_t>
  static void Mac() {
    assert(Rows(kSums) == Rows(kRows) && Rows(kQuads) == 16);
    for (int i = 0; i < Rows(kSums); ++i) {
      AddRow<RowByte, QuadByte>(registers[kSums].bytes[i], registers[kRows].bytes[i],
                                registers[kQuads].bytes);
    }
  }

 private:
  static int Rows(int which) {
    assert(registers[which].rows > 0);
    return registers[which].rows;
  }

  template <class RowByte, class QuadByte>
  __attribute__((no_sanitize("address", "undefined"))) static void AddRow(
      uint8_t* to, const uint8_t* row, const uint8_t quads[][64]) {
    uint32_t sums[16];
    std::memcpy(sums, to, 64);
    for (int k = 0; k < 64; ++k) {
      for (int n = 0; n < 16; ++n)
        sums[n] += RowByte(row[k]) * QuadByte(quads[k / 4][4 * n + k % 4]);
    }
    std::memcpy(to, sums, 64);
  }
};
