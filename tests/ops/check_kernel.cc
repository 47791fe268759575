// Compares a kernel with plain loops, on buffers of the exact size and on threads. Every value is a
// small whole number or a power of two, so float sums are exact too; see also CountChanged.
//
// The kernel is linked in as kChecked, and the program's argument is the name of its file.
#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "cpu.h"
#include "schedule.h"

namespace jaxquant {
extern const Kernel kChecked;
}
using namespace jaxquant;

static std::mt19937 chance;
constexpr Fetching kPlain{}, kIntel{true}, kZen1{false, false, false, true}, kZen5{false, true};
constexpr Fetching kZen3{false, false, true, false, true}, kNarrowZen4{false, false, true};
constexpr Fetching kZen4{false, false, false, false, false, true, true};
constexpr Fetching kFetchings[] = {kPlain, kIntel, kZen1, kZen3, kZen4, kZen5};

constexpr bool operator==(Fetching a, Fetching b) {
  return a.by_pages == b.by_pages && a.into_first == b.into_first &&
         a.large_panels == b.large_panels && a.past_caches == b.past_caches &&
         a.by_pages_at_times == b.by_pages_at_times && a.eight_rows == b.eight_rows &&
         a.after_packing == b.after_packing;
}
// The five generations of EPYC, and what came before them.
static_assert(FetchingOfAmd(0x800f12, false) == kZen1 && FetchingOfAmd(0x830f10, false) == kZen3);
static_assert(FetchingOfAmd(0xa00f11, false) == kZen3 && FetchingOfAmd(0xa10f11, true) == kZen4);
static_assert(FetchingOfAmd(0xa10f11, false) == kNarrowZen4 &&
              FetchingOfAmd(0xa50f00, false) == kZen3);
static_assert(FetchingOfAmd(0xb00f21, true) == kZen5 && FetchingOfAmd(0x660f01, false) == kPlain);

// Writes `value`, which `type` holds exactly, and is a power of two if that is float16.
static void Put(std::vector<char>& to, Type type, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  if (type == Type::kInt8) bits = static_cast<int>(value);
  if (type == Type::kBfloat16) bits >>= 16;
  if (type == Type::kFloat16) bits = bits >> 31 << 15 | ((bits >> 23 & 255) - 112) << 10;
  const int size = type == Type::kFloat32 ? 4 : type == Type::kInt8 ? 1 : 2;
  for (int i = 0; i < size; ++i) to.push_back(bits >> 8 * i);
}

static void Multiply(const Problem& p, int64_t batch, int most_threads,
                     const Kernel& kernel = kChecked) {
  std::vector<std::thread> threads;
  MultiplyAll(kernel, p, batch,
              {most_threads, [&](std::function<void()> work) { threads.emplace_back(work); }});
  for (std::thread& thread : threads) thread.join();
}

static int CountWrong(int64_t m, int64_t k, int64_t n, bool transposed, bool nibbles, bool integer,
                      std::optional<Fetching> fetching, int threads,
                      std::optional<bool> plain_and_unsigned = {},
                      std::optional<size_t> peak = {}) {
  const int64_t batch = 1 + (chance() % 8 == 0), bytes = nibbles ? (k + 1) / 2 : k;
  // A peaked x has a few runs of codes at the limits of a 16-bit sum, and meets extreme weights.
  // Given a `peak`, its first tile also starts with that many of the lowest code.
  const bool extreme = chance() % 4 == 0, peaked = chance() % 2 || peak;
  Problem p{};
  p.m = m, p.k = k, p.n = n, p.transposed = transposed, p.integer = integer;
  p.shares_x = chance() % 2;
  p.is_unsigned = chance() % 2, p.w_stride = transposed ? bytes : n;
  p.fetching = fetching.value_or(kFetchings[chance() % std::size(kFetchings)]);
  p.x_type = integer && chance() % 2 ? Type::kInt8
             : chance() % 2          ? Type::kFloat32
                                     : Type::kBfloat16;
  p.scale_type = nibbles || !integer ? static_cast<Type>(chance() % 4) : Type::kNone;
  if (plain_and_unsigned) p.scale_type = Type::kNone, p.is_unsigned = *plain_and_unsigned;
  p.group_shift = p.scale_type == Type::kNone || chance() % 6 == 0 ? 30 : 3 + chance() % 6;
  p.groups = ((k - 1) >> p.group_shift) + 1;

  // A row that the kernel quantizes has a peak of 127, so that its scale is 1.
  const int lowest = !integer ? -16 : p.x_type == Type::kInt8 ? -128 : -127;
  std::vector<int> x((p.shares_x ? 1 : batch) * m * k);
  std::vector<char> stored_x, stored_scales;
  bool limits = false;
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] = extreme || i % k == 0 ? lowest : lowest + static_cast<int>(chance() % (-2 * lowest));
    if (i % k % 8 == 0) limits = chance() % 16 == 0;
    if (peaked && integer && i % k) {
      const int sizes[] = {0, 0, 1, 2, 63, 64, 65, 126, 127, -lowest};
      x[i] = limits ? std::min(sizes[chance() % 10] * (chance() % 2 ? 1 : -1), 127) : x[i] * 3 / 8;
    }
    if (i / k < kPreparedRows && i % k < peak.value_or(0)) x[i] = lowest;
    Put(stored_x, p.x_type, x[i]);
  }
  std::vector<uint8_t> w(batch * bytes * n);
  for (uint8_t& byte : w) {
    byte = !extreme ? chance() : p.is_unsigned ? 0xff : nibbles ? 0x77 : 0x80;
    if (peaked && !nibbles) byte = (p.is_unsigned ? 0 : 0x80) ^ (chance() % 2 ? 0xff : 0);
  }
  const bool offset = p.is_unsigned && !nibbles;
  const bool affine = p.scale_type != Type::kNone && (offset || chance() % 2);
  std::vector<float> scales(batch * p.groups * n, 1);
  std::vector<int8_t> zeros(scales.size());
  for (size_t i = 0; p.scale_type != Type::kNone && i < scales.size(); ++i) {
    Put(stored_scales, p.scale_type,
        scales[i] = (chance() % 2 ? 1 : -1) * (chance() % 2 ? 1 : 0.5));
    if (affine) zeros[i] = (extreme ? 0 : chance() % 16) - 8 * !p.is_unsigned + 120 * offset;
  }
  if (p.scale_type == Type::kNone && p.x_type != Type::kInt8 && chance() % 2) {
    for (float& scale : scales) scale = chance() % 2 ? 2 : -0.5;
    p.column_scales = scales.data();
  }
  int whole_levels[16];
  for (int i = 0; i < 16; ++i) whole_levels[i] = p.is_unsigned || i < 8 ? i : i - 16;
  // Like NF4's, this level needs more than two bytes, and has no zero points.
  if (!integer && chance() % 2 && !affine) whole_levels[3] = 257;
  float levels[16];
  std::copy_n(whole_levels, 16, levels);
  std::vector<uint32_t> out(batch * m * n);
  stored_x.shrink_to_fit(), stored_scales.shrink_to_fit();
  p.x = stored_x.data(), p.w = w.data(), p.out = out.data(), p.scales = stored_scales.data();
  p.zeros = affine ? zeros.data() : nullptr, p.levels = nibbles ? levels : nullptr;

  Multiply(p, batch, threads);

  int wrong = 0;
  std::vector<int> halves(k);  // Whole numbers are far quicker under qemu.
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t col = 0; col < n; ++col) {
      const auto at = [&](int64_t i, int64_t length) {
        return b * length * n + (transposed ? col * length + i : i * n + col);
      };
      for (int64_t group = 0, i = 0; group < p.groups; ++group) {
        const int8_t stored = zeros[at(group, p.groups)];
        const int zero = affine && offset ? static_cast<uint8_t>(stored) - 128 : stored;
        const int step = 2 * scales[at(group, p.groups)];
        for (; i < k && i >> p.group_shift == group; ++i) {
          const uint8_t byte = w[at(nibbles ? i / 2 : i, bytes)];
          const int level = nibbles         ? whole_levels[byte >> i % 2 * 4 & 15]
                            : p.is_unsigned ? byte - 128
                                            : static_cast<int8_t>(byte);
          halves[i] = (level - zero) * step;
        }
      }
      for (int64_t row = b * m; row < (b + 1) * m; ++row) {
        const int* own = &x[(p.shares_x ? row % m : row) * k];
        const double sum = std::inner_product(own, own + k, halves.data(), int64_t{0}) / 2.0;
        float found;
        std::memcpy(&found, &out[row * n + col], 4);
        // The longest integer sums have more bits than a float, and are rounded once.
        wrong += p.x_type == Type::kInt8 && !nibbles
                     ? sum != static_cast<int32_t>(out[row * n + col])
                 : integer && !nibbles ? static_cast<float>(sum) != found
                                       : sum != found;
      }
    }
  }
  return wrong;
}

static std::chrono::milliseconds delay;
static std::atomic<int> handovers;

// The kernel, but slow on the first columns, so that other threads come to take over the next.
static void HoldUp(const Problem& p, const Block& b, void* scratch) {
  thread_local Block before{};
  handovers += b.begin > b.first && (b.col != before.col || b.begin != before.end);
  before = b;
  if (b.col == 0 && b.first == 0 && b.end < b.depth && !handovers)
    std::this_thread::sleep_for(delay);
  kChecked.multiply(p, b, scratch);
}

// Here sums are rounded, so their order shows. Counts the numbers of threads that change a bit.
static int CountChanged(int64_t m, int64_t k, int64_t n, bool nibbles, bool integer,
                        Fetching fetching = kIntel, bool hands_over = false) {
  Problem p{};
  p.m = m, p.k = k, p.n = p.w_stride = n, p.integer = integer, p.x_type = Type::kFloat32;
  p.group_shift = nibbles ? 5 : 30, p.groups = nibbles ? (k + 31) / 32 : 1, p.fetching = fetching;
  std::vector<float> x(m * k), scales(p.groups * n), alone(m * n), shared(m * n);
  std::vector<uint8_t> w((nibbles ? (k + 1) / 2 : k) * n);
  const float levels[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  // Few are large, so SplitBytes takes them.
  for (float& value : x) value = chance() / 7e9f / (chance() % 32 ? 3 : 1);
  for (float& value : scales) value = chance() / 7e9f;
  for (uint8_t& byte : w) byte = chance();
  p.x = x.data(), p.w = w.data();
  if (nibbles) p.scale_type = Type::kFloat32, p.scales = scales.data(), p.levels = levels;
  p.out = alone.data(), Multiply(p, 1, 1);
  int changed = 0;
  p.out = shared.data();
  if (!hands_over) {
    for (int threads : {3, 8}) Multiply(p, 1, threads), changed += shared != alone;
    return changed;
  }
  Kernel slow = kChecked;
  slow.multiply = HoldUp, handovers = 0;
  for (delay = std::chrono::milliseconds(20); !handovers && delay.count() < 20'000; delay *= 4) {
    std::fill(shared.begin(), shared.end(), -1);
    Multiply(p, 1, 2, slow), changed += shared != alone;
  }
  return changed + !handovers;
}

int main(int, char** arguments) {
  std::feraiseexcept(FE_INEXACT);  // Until that flag is set, qemu does floats in software.
  int wrong = 0, products = 0;
  const std::string_view name = arguments[1];
  const bool amx = name == "amx", integer = name.find("floats") == name.npos;
#ifdef JQ_AMX
  if (amx) MayUseAmx();  // The emulation needs no permission.
#endif
  const auto check = [&](int64_t m, int64_t k, int64_t n, std::optional<Fetching> fetching = {},
                         int threads = 3) {
    if (amx && m <= kStreamRows) return;
    for (int variant = 0; variant < (amx ? 8 : 4); ++variant, ++products) {
      wrong += CountWrong(m, k, n, variant & 1, !amx && variant & 2, integer, fetching, threads);
    }
  };
  for (int m : {1, 2, 3, 4, 5, 13}) {
    for (int k : {1, 7, 64, 67, 259, 1031}) {
      for (int n : {1, 17, 64, 131}) check(m, k, n);
    }
  }
  // Each crosses the edge of a block, a panel or a thread's share.
  check(6, 263, 397), check(8, 131, 70), check(9, 131, 70), check(1, 391, 4099),
      check(7, 130, 3051, {}, 1), check(50, 1031, 67), check(53, 9, 261), check(389, 99, 5),
      check(18, 1217, 70), check(22, 259, 600), check(61, 523, 390);
  // Floats times 8-bit codes have loops for each sign, and for each number of rows in a pass.
  for (int m : {3, 4, 5, 6, 7, 9, 12, 13, 17}) {
    for (int variant = 0; !integer && variant < 4; ++variant, ++products) {
      wrong += CountWrong(m, 48 * m + 37, variant & 1 ? 11 : 75, variant & 1, false, false, {}, 1,
                          variant & 2);
    }
  }
  if (!integer) wrong += CountWrong(16, 805, 11, true, false, false, kZen5, 1, false), ++products;
  // Fetching by pages reads long rows eight at a time, and gives strips more rows of x.
  for (Fetching how : {kPlain, kIntel}) {
    for (int k : {1, 3, 4, 5, 8, 9, 12, 13, 17, 29}) check(1, k, 3071 + 7 * k, how);
    check(1, 5, 8192, how), check(1, 11, 8193, how), check(1, 581, 3101, how);
  }
  for (int k : {3, 8, 13, 391}) {
    check(2, k, 3101, kIntel), check(3, k, 767 + k, kIntel), check(4, k, 1541, kIntel);
  }
  check(2, 37, 8191, kIntel), check(49, 261, 131, kIntel), check(96, 131, 3075, kIntel),
      check(97, 131, 200, kIntel);
  // Zen 5 does both too, and in wider blocks.
  check(1, 13, 4161, kZen5, 1), check(3, 21, 777, kZen5), check(4, 11, 8192, kZen5, 1);
  check(2, 9, 8263, kZen5, 1), check(95, 67, 1091, kZen5);
  // It streams bytes from several places. Some may be empty or short, and a part may have its own.
  const auto check_apart = [&](int64_t m, int64_t k, int64_t n, int threads = 1) {
    for (int variant = 0; !amx && variant < 4; ++variant, ++products) {
      wrong += CountWrong(m, k, n, variant & 1, false, integer, kZen5, threads, variant & 2);
    }
  };
  for (int m : {1, 2, 3, 4}) {
    check_apart(m, m, 1), check_apart(m, 4 + m, 1 + m), check_apart(m, 128, 128);
    check_apart(m, 67 * m, 69 + m);
  }
  check_apart(2, 773, 1091, 5), check_apart(4, 389, 1365, 2);
  check_apart(1, 772, 1088, 5);  // One row of x meets a round (k, n) weight two rows at a time.
  // Zen 4 reads eight rows at any width, which may pass the last one.
  check(3, 3, 70, kZen4), check(3, 12, 4161, kZen4, 1), check(4, 8, 4096, kZen4, 1);
  check(4, 389, 1367, kZen4);
  // From 12 rows its panels are deeper, and the last ones across and down are cut short.
  check(12, 128, 192, kZen4, 1), check(17, 263, 461, kZen4, 1), check(13, 131, 2311, kZen4, 1);
  // Zen 3 has deeper strips, and fetches long rows by pages.
  check(9, 4227, 35, kZen3), check(13, 8195, 7, kZen3), check(18, 4099, 17, kZen3);
  check(1, 3101, 37, kZen3), check(6, 131, 1100, kZen3);
  check(5, 519, 1024, kZen3, 1), check(10, 263, 1157, kZen3, 1);
  check(13, 267, 256, kZen3, 1), check(47, 521, 293, kZen3, 1);  // With more rows, narrower too.
  check(3, 21, 4211, kZen3), check(4, 13, 8263, kZen3, 1), check(1, 11, 8263, kZen3, 1);
  check(101, 1063, 37, kZen3, 1);                             // Many rows have deeper panels.
  check(1, 13, 8192, kZen1, 1), check(4, 9, 8263, kZen1, 1);  // Its streams are wide too.
  // SplitBytes needs no panel for a few tiles, if the weight's sides are round enough.
  const auto check_split = [&](int64_t m, int64_t k, int64_t n, bool transposed, size_t peak = 0,
                               Fetching how = kZen3) {
    for (int is_unsigned = 0; integer && is_unsigned < 2; ++is_unsigned, ++products) {
      wrong +=
          CountWrong(m, k, n, transposed, false, true, how, 1 + is_unsigned, is_unsigned, peak);
    }
  };
  for (int m : {5, 6, 7, 8, 16}) check_split(m, 2048, 7 * m + 1, true);
  check_split(24, 4224, 33, true), check_split(5, 640, 1091, true);
  check_split(16, 32768, 3, true, 4096);  // As many rests as the scratch memory holds
  for (int m : {9, 10, 11, 32}) check_split(m, 264 + 8 * m, 320, false);
  check_split(16, 136, 32, false), check_split(12, 72, 4096, false),
      check_split(13, 40, 288, false);
  check_split(32, 1024, 64, false, 256);
  // Nor does VNNI on Zen 4, if the rows of the weight lie whole pages apart.
  check(16, 48, 4096, kZen4, 1), check(19, 80, 4096, kZen4), check(48, 16, 4096, kZen4, 1);
  // On Zen 5 no integer kernel does, at any stride.
  for (int m : {9, 22, 32, 48}) check_split(m, 16 * m - 112, 64 * (m % 7), false, 0, kZen5);
  check_split(13, 2048, 35, true, 0, kZen5);
  // Nor do floats, if the codes are signed.
  for (int m : {5, 6, 7, 48}) {
    if (integer) break;
    wrong += CountWrong(m, 28 * m, 64 * (m % 7 + 1), false, false, false, kZen5, 2, false),
        ++products;
  }
  // Its other panels take one pass if they are whole, and many rows of int8 go a few at a time.
  check(5, 512, 64, kZen5), check(7, 255, 128, kZen5), check(19, 1043, 131, kZen5);
  check(48, 263, 70, kZen5), check(97, 256, 64, kZen5, 1), check(197, 291, 67, kZen5, 1);
  // Cuts along k: of strips, in even and odd numbers, in several blocks, and into many parts.
  check(5, 1931, 161, kIntel), check(7, 1409, 331, kIntel), check(13, 1699, 97, kIntel);
  check(3, 389, 4201, {}, 2), check(2, 1543, 1361, {}, 7);
  // Many rows, which may be read in place, meet each width of a last strip, in one panel or more.
  for (int n : {3, 16, 24, 33, 57, 64 + 9, 64 + 32, 128 + 41}) check(101, n % 3 ? 24 : 1048, n);
  check(99, 28, 19), check(397, 264, 40, {}, 7);
  for (int nibbles = 0; !amx && nibbles < 2; ++nibbles) {
    wrong +=
        CountChanged(1, 773, 3101, nibbles, integer) + CountChanged(5, 1931, 161, nibbles, integer);
    wrong += CountChanged(2, 383, 1400, nibbles, integer);  // Threads narrow it to another loop.
    wrong += CountChanged(1, 383, 4096, nibbles, integer, kZen5);  // Likewise.
    wrong += CountChanged(1, 380, 4096, nibbles, integer, kZen5);
    wrong += CountChanged(2, 381, 4093, nibbles, integer, kZen5);
    wrong += CountChanged(3, 380, 4097, nibbles, integer, kZen5);
    wrong += CountChanged(131, 520, 83, nibbles, integer);  // Threads cut its rows differently.
    wrong += CountChanged(131, 520, 83, nibbles, integer, kZen5);
    // Columns change threads on the way: in streams, with parts and without, and in strips.
    wrong += CountChanged(1, 523, 3101, nibbles, integer, kIntel, true);
    wrong += CountChanged(1, 1532, 3136, nibbles, integer, kZen5, true);
    wrong += CountChanged(2, 1029, 4093, nibbles, integer, kZen5, true);
    wrong += CountChanged(2, 229, 6001, nibbles, integer, kZen3, true);
    wrong += CountChanged(3, 293, 4201, nibbles, integer, kZen4, true);
    wrong += CountChanged(7, 1031, 1091, nibbles, integer, kIntel, true);
    wrong += CountChanged(9, 523, 2111, nibbles, integer, kZen3, true);
    wrong += CountChanged(9, 776, 2112, nibbles, integer, kZen3, true);
    wrong += CountChanged(12, 523, 1091, nibbles, integer, kZen4, true);
    wrong += CountChanged(11, 784, 1088 + 3 * nibbles, nibbles, integer, kZen5, true);
  }
  if (integer && !amx) wrong += CountChanged(17, 528, 4096, false, true, kZen4, true);
  if (amx) {
    check(16, 192, 200), check(32, 200, 300), check(33, 131, 35), check(48, 70, 2051);
    check(49, 4163, 131), check(384, 5, 256);
    check(33, 21824, 1), check(33, 21825, 1);  // x just fits, and does not.
    check(12289, 3, 2);                        // Its last block has one row.
  }
  std::printf("%d wrong sums in %d products\n", wrong, products);
}
