// The XLA FFI handler: checks a call, cuts it into blocks, and shares them over XLA's threads.
#include <algorithm>
#include <atomic>
#include <memory>
#include <string_view>
#include <thread>

#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;

// Null unless this CPU and its operating system can run the kernel.
Kernel* FindKernel(std::string_view name) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool vnni = avx2 && __builtin_cpu_supports("avx512f") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  if (name == "avx512_vnni" && vnni) return RunAvx512Vnni;
  if (name == "avx2" && avx2) return RunAvx2;
  return nullptr;
}

// Below this many multiply-accumulates a thread, waking another costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 18;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Job {
 public:
  Job(Kernel* kernel, const Problem& p, int64_t batch, int64_t threads) : kernel_(kernel), p_(p) {
    threads = std::clamp<int64_t>(batch * p.m * p.k * p.n / kWorkPerThread, 1, threads);
    row_blocks_ = CeilDiv(p.m, kMaxRows);
    rows_ = CeilDiv(p.m, row_blocks_);
    // A streamed (k, n) weight is read fastest in long runs, so it gets as few blocks as it can.
    // A short last block of rows may be streamed too, which takes any width that panels do.
    const int64_t widest = p.m > kStreamRows ? kMaxPanelCols : kMaxStreamCols;
    const int64_t shares = CeilDiv(threads, batch * row_blocks_);
    const int64_t blocks = CeilDiv(CeilDiv(p.n, widest), shares) * shares;
    cols_ = CeilDiv(CeilDiv(p.n, blocks), kColumnUnit) * kColumnUnit;
    col_blocks_ = CeilDiv(p.n, cols_);
    tasks_ = batch * row_blocks_ * col_blocks_;
    helpers_ = std::min(threads, tasks_) - 1;
  }

  int64_t helpers() const { return helpers_; }

  // Runs blocks until none is left. A helper that starts late finds none, and touches no buffer.
  void Work() {
    for (int64_t task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_;) {
      const int64_t col = task % col_blocks_ * cols_;
      const int64_t row = task / col_blocks_ % row_blocks_ * rows_;
      const int64_t batch = task / col_blocks_ / row_blocks_;
      Problem p = p_;
      p.x = static_cast<const char*>(p.x) + batch * p.m * p.k * (p.integer ? 1 : 4);
      p.w += batch * p.k * p.n;
      p.out = static_cast<char*>(p.out) + batch * p.m * p.n * 4;
      kernel_(p, {row, std::min(rows_, p.m - row), col, std::min(cols_, p.n - col)}, Scratch());
      done_.fetch_add(1, std::memory_order_release);
    }
  }

  // Waits only for blocks that are already running, so a busy pool cannot deadlock it.
  void Wait() const {
    while (done_.load(std::memory_order_acquire) < tasks_) std::this_thread::yield();
  }

 private:
  static void* Scratch() {
    struct alignas(64) Memory {
      char bytes[kScratchBytes];
    };
    thread_local const std::unique_ptr<Memory> memory(new Memory);
    return memory.get();
  }

  Kernel* kernel_;
  Problem p_;
  int64_t rows_, cols_, row_blocks_, col_blocks_, tasks_, helpers_;
  std::atomic<int64_t> next_{0}, done_{0};
};

ffi::Error Dot(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer w,
               ffi::Result<ffi::AnyBuffer> out, std::string_view kernel_name, bool transposed) {
  Kernel* kernel = FindKernel(kernel_name);
  if (!kernel) return ffi::Error::InvalidArgument("jaxquant: this CPU cannot run the kernel");

  const bool integer = x.element_type() == ffi::S8, biased = w.element_type() == ffi::U8;
  if (!(integer || x.element_type() == ffi::F32) || !(biased || w.element_type() == ffi::S8) ||
      out->element_type() != (integer ? ffi::S32 : ffi::F32)) {
    return ffi::Error::InvalidArgument("jaxquant: the kernel does not take these dtypes");
  }
  const auto xs = x.dimensions(), ws = w.dimensions(), os = out->dimensions();
  if (xs.size() != 3 || ws.size() != 3 || os.size() != 3 || ws[0] != xs[0] || os[0] != xs[0] ||
      os[1] != xs[1] || ws[transposed ? 2 : 1] != xs[2] || ws[transposed ? 1 : 2] != os[2] ||
      x.element_count() == 0 || w.element_count() == 0) {
    return ffi::Error::InvalidArgument("jaxquant: the kernel's operands do not fit each other");
  }

  const auto* codes = static_cast<const uint8_t*>(w.untyped_data());
  const Problem problem{
      x.untyped_data(), codes, out->untyped_data(), xs[1], xs[2], os[2], integer, transposed,
      biased};
  const int64_t threads = std::max<int64_t>(pool.num_threads(), 1);
  const auto job = std::make_shared<Job>(kernel, problem, xs[0], threads);
  for (int64_t i = 0; i < job->helpers(); ++i) pool.Schedule([job] { job->Work(); });
  job->Work();
  job->Wait();
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxquant

#pragma GCC visibility push(default)

// Raised, here and in native.py, whenever the handler's contract changes.
extern "C" int JaxquantAbi() { return 1; }

extern "C" int JaxquantCanRun(const char* name) { return jaxquant::FindKernel(name) != nullptr; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantDot, jaxquant::Dot,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<bool>("transposed"));

#pragma GCC visibility pop
