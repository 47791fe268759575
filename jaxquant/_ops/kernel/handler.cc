// The XLA FFI handlers. They check a call, cut a dot into blocks, and share them over XLA's
// threads.
#include <algorithm>
#include <atomic>
#include <memory>
#include <string_view>
#include <thread>
#include <utility>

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
    // A streamed (k, n) weight is read fastest in whole rows, so it is cut along k. The cuts depend
    // on the shape alone, which keeps float sums the same for any number of threads.
    const bool by_rows = p.m <= kStreamRows && !p.transposed;
    const int64_t parts = by_rows && batch == 1 ? std::clamp<int64_t>(p.k / 192, 1, 16) : 1;
    depth_ = CeilDiv(CeilDiv(p.k, parts), 4) * 4;
    parts_ = CeilDiv(p.k, depth_);
    if (parts_ > 1) partial_.reset(new char[(parts_ - 1) * p.m * p.n * 4]);

    const int64_t others = batch * row_blocks_ * parts_, shares = CeilDiv(threads, others);
    const int64_t fewest = CeilDiv(p.n, by_rows ? kMaxStreamCols : kMaxPanelCols);
    cols_ = CeilDiv(CeilDiv(p.n, CeilDiv(fewest, shares) * shares), kColumnUnit) * kColumnUnit;
    col_blocks_ = CeilDiv(p.n, cols_);
    tasks_ = others * col_blocks_;
    helpers_ = std::min(threads, tasks_) - 1;
  }

  int64_t helpers() const { return helpers_; }

  // Runs blocks until none is left. A helper that starts late finds none, and touches no buffer.
  void Work() {
    for (int64_t task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_;) {
      const auto digit = [&task](int64_t base) { return std::exchange(task, task / base) % base; };
      const int64_t col = digit(col_blocks_) * cols_, row = digit(row_blocks_) * rows_;
      const int64_t part = digit(parts_), batch = task, k = part * depth_;
      Problem p = p_;
      p.x = static_cast<const char*>(p.x) + (batch * p.m * p.k + k) * (p.integer ? 1 : 4);
      p.w += (batch * p.k + k) * p.n;
      p.out = part ? &partial_[(part - 1) * p.m * p.n * 4]
                   : static_cast<char*>(p.out) + batch * p.m * p.n * 4;
      p.k = std::min(depth_, p.k - k);
      kernel_(p, {row, std::min(rows_, p.m - row), col, std::min(cols_, p.n - col)}, Scratch());
      done_.fetch_add(1, std::memory_order_release);
    }
  }

  // Waits only for blocks that are already running, so a busy pool cannot deadlock it.
  void Finish() const {
    while (done_.load(std::memory_order_acquire) < tasks_) std::this_thread::yield();
    p_.integer ? AddParts<uint32_t>() : AddParts<float>();
  }

 private:
  template <class Sum>
  void AddParts() const {
    const int64_t size = p_.m * p_.n;
    Sum* out = static_cast<Sum*>(p_.out);
    const Sum* from = reinterpret_cast<const Sum*>(partial_.get());
    for (int64_t part = 1; part < parts_; ++part, from += size) {
      for (int64_t i = 0; i < size; ++i) out[i] += from[i];
    }
  }

  static void* Scratch() {
    struct alignas(64) Memory {
      char bytes[kScratchBytes];
    };
    thread_local const std::unique_ptr<Memory> memory(new Memory);
    return memory.get();
  }

  Kernel* kernel_;
  Problem p_;
  int64_t rows_, cols_, depth_, row_blocks_, col_blocks_, parts_, tasks_, helpers_;
  std::unique_ptr<char[]> partial_;  // The sums of every part but the first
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
      x.untyped_data(), codes, out->untyped_data(), xs[1], xs[2], os[2], xs[2], integer,
      transposed,       biased};
  const int64_t threads = std::max<int64_t>(pool.num_threads(), 1);
  const auto job = std::make_shared<Job>(kernel, problem, xs[0], threads);
  for (int64_t i = 0; i < job->helpers(); ++i) pool.Schedule([job] { job->Work(); });
  job->Work();
  job->Finish();
  return ffi::Error::Success();
}

ffi::Error QuantizeRows(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::S8> codes,
                        ffi::ResultBuffer<ffi::F32> scales) {
  const size_t rows = scales->element_count(), size = x.element_count();
  if (!FindKernel("avx2") || rows == 0 || size % rows || codes->element_count() != size) {
    return ffi::Error::InvalidArgument("jaxquant: these rows cannot be quantized natively");
  }
  for (size_t row = 0, length = size / rows; row < rows; ++row) {
    scales->typed_data()[row] =
        QuantizeRow(x.typed_data() + row * length, length, codes->typed_data() + row * length);
  }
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantQuantizeRows, jaxquant::QuantizeRows,
                              xla::ffi::Ffi::Bind()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Ret<xla::ffi::Buffer<xla::ffi::S8>>()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F32>>());

#pragma GCC visibility pop
