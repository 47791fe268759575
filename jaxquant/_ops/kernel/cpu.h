// Which kernel this CPU runs, and how it fetches.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#ifdef JQ_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "kernel.h"

namespace jaxquant {

#ifdef JQ_AVX_VNNI
// VNNI on 256-bit vectors, as in Intel's desktop and laptop CPUs.
inline bool HasAvxVnni() {
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return features >> 4 & 1;
}
#endif

// What a kernel's name stands for, by the type that x is multiplied as.
struct Kernels {
  const Kernel *floats, *integers;
};

// Nothing unless this CPU and its operating system can run them.
inline std::optional<Kernels> FindKernels(std::string_view name) {
#if defined(__x86_64__)
  // Every CPU with AVX2 also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (name == "avx512_vnni" && vnni) return Kernels{&kAvx512Floats, &kAvx512Vnni};
  // The names are API, so "avx2" is the best kernel for any CPU that lacks AVX-512 VNNI.
#ifdef JQ_AVX_VNNI
  static const bool narrow_vnni = HasAvxVnni();
  if (name == "avx2" && avx2 && !avx512 && narrow_vnni) return Kernels{&kAvx2Floats, &kAvx2Vnni};
#endif
  if (name == "avx2" && avx512 && !vnni) return Kernels{&kAvx512Floats, &kAvx512};
  if (name == "avx2" && avx2) return Kernels{&kAvx2Floats, &kAvx2};
#elif defined(__linux__)
  if (name == "neon" && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return Kernels{&kNeonFloats, &kNeon};
#elif defined(__APPLE__)
  if (name == "neon") return Kernels{&kNeonFloats, &kNeon};
#endif
  return std::nullopt;
}

#ifdef JQ_AMX
// Linux lends AMX only to a process that asks. It refuses if a signal stack could not hold the
// registers, and afterwards refuses such stacks, so this asks no sooner than it must.
inline bool MayUseAmx() {
  constexpr int kInt8Bit = 25, kRequestPermission = 0x1023, kRegisters = 18;
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return features >> kInt8Bit & 1 && syscall(SYS_arch_prctl, kRequestPermission, kRegisters) == 0;
}
#endif

// AMX has no name of its own: it takes from VNNI the products on which it measured faster.
inline const Kernel& ForProblem(const Kernels& kernels, const Problem& p) {
  if (!p.integer) return *kernels.floats;
#ifdef JQ_AMX
  if (kernels.integers == &kAvx512Vnni && !p.levels && p.m > kStreamRows && p.k * p.n >= 1 << 16) {
    static const bool allowed = MayUseAmx();
    if (allowed) return kAmx;
  }
#endif
  return *kernels.integers;
}

// `version` is what CPUID's first leaf gives. Zen 2 shares Zen 1's family, and Zen 4 Zen 3's.
constexpr Fetching FetchingOfAmd(unsigned version, bool has_avx512) {
  const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  const unsigned model = (version >> 4 & 0xf) | (version >> 12 & 0xf0);
  Fetching how{};
  if (family >= 0x1a) {
    how.into_first = true;
  } else if (family == 0x17 && model < 0x30) {
    how.past_caches = true;
  } else {
    // A virtual machine may hide Zen 4's AVX-512.
    const bool zen4 = family == 0x19 && (model >> 4 == 1 || model >= 0x60);
    how.large_panels = family >= 0x17 && !has_avx512;
    how.by_pages_at_times = how.large_panels && !zen4;
    how.eight_rows = how.after_packing = zen4 && has_avx512;
  }
  return how;
}

inline Fetching BestFetching() {
#if defined(__x86_64__)
  if (!__builtin_cpu_is("amd")) return {__builtin_cpu_is("intel") != 0};
  unsigned version = 0, unused;
  __get_cpuid(1, &version, &unused, &unused, &unused);
  return FetchingOfAmd(version, __builtin_cpu_supports("avx512f"));
#else
  return {};
#endif
}

inline Fetching FetchingFor(const Problem& p, int64_t batch, int64_t threads) {
  static const Fetching best = BestFetching();
  // A smaller weight might stay for its next use: Zen 1 has 2 MB a core, shared among four.
  const int64_t bytes = batch * p.k * p.n / (p.levels ? 2 : 1);
  const bool large = bytes >= std::max<int64_t>(threads, 4) << 21;
  // A line that is fetched too far ahead leaves the first cache unread, and is then in none.
  const bool near = p.transposed ? p.w_stride <= 8192 : !p.levels;
  Fetching how = best;
  how.past_caches &= large && near;
  return how;
}

}  // namespace jaxquant
