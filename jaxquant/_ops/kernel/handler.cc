// The XLA FFI handlers. They check a call, and run it on XLA's threads.
#include <algorithm>
#include <string_view>
#include <utility>

#include "cpu.h"
#include "schedule.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;

Pool PoolOf(ffi::ThreadPool& pool) {
  return {std::max<int64_t>(pool.num_threads(), 1),
          [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

Type TypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return Type::kFloat32;
    case ffi::BF16:
      return Type::kBfloat16;
    case ffi::F16:
      return Type::kFloat16;
    case ffi::S8:
      return Type::kInt8;
    default:
      return Type::kNone;
  }
}

bool HoldsBytes(const ffi::AnyBuffer& buffer) {
  return buffer.element_type() == ffi::S8 || buffer.element_type() == ffi::U8;
}

bool IsWhole(float level) { return level == static_cast<int8_t>(level); }

ffi::Error Refusal(const char* why) {
  return ffi::Error::InvalidArgument(std::string("jaxquant: ") + why);
}

// x is (batch or 1, m, k). `weight` is the codes, and then any scales and zero points; each holds
// (layers, batch, rows, columns) elements, and `layer` picks one without a copy. `levels` is empty
// for 8-bit codes.
ffi::Error Dot(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::BufferR0<ffi::S32> layer,
               ffi::RemainingArgs weight, ffi::Result<ffi::AnyBuffer> out,
               std::string_view kernel_name, bool transposed, bool is_unsigned, bool quantize,
               int64_t group_shift, ffi::Span<const float> levels) {
  const auto kernels = FindKernels(kernel_name);
  if (!kernels) return Refusal("this CPU cannot run the kernel");
  const auto xs = x.dimensions(), os = out->dimensions();
  const bool nibbles = levels.size() == 16;
  if (xs.size() != 3 || os.size() != 3 || (xs[0] != 1 && os[0] != xs[0]) || os[1] != xs[1] ||
      !x.element_count() || !out->element_count() || weight.size() < 1 || weight.size() > 3 ||
      (!nibbles && levels.size()) || group_shift < 3 || group_shift > 30) {
    return Refusal("the kernel's operands do not fit each other");
  }

  Problem p{};
  p.m = xs[1], p.k = xs[2], p.n = os[2];
  p.x = x.untyped_data(), p.x_type = TypeOf(x), p.out = out->untyped_data();
  p.shares_x = xs[0] == 1;
  p.integer = quantize || p.x_type == Type::kInt8;
  p.transposed = transposed, p.is_unsigned = is_unsigned;
  p.levels = nibbles ? levels.begin() : nullptr;
  p.group_shift = group_shift, p.groups = ((p.k - 1) >> group_shift) + 1;
  const bool given = p.x_type == Type::kInt8,
             converted = quantize || nibbles || p.groups > 1 || p.x_type == Type::kBfloat16;
  if (p.x_type == Type::kNone || p.x_type == Type::kFloat16 ||
      (given && (quantize || weight.size() > 1)) ||
      out->element_type() != (given && !nibbles ? ffi::S32 : ffi::F32) ||
      (converted && p.k > kMaxConverted)) {
    return Refusal("the kernel does not take this input");
  }

  const int64_t bytes = nibbles ? (p.k + 1) / 2 : p.k;
  p.w_stride = transposed ? bytes : p.n;
  for (size_t i = 0; i < weight.size(); ++i) {
    const auto buffer = weight.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return buffer.error();
    const Type type = TypeOf(*buffer);
    const int64_t size = os[0] * p.n * (i ? p.groups : bytes), count = buffer->element_count();
    if (count == 0 || count % size ||
        (i == 1 ? type == Type::kNone || type == Type::kInt8 : !HoldsBytes(*buffer))) {
      return Refusal("the kernel's weight does not fit its input");
    }
    const int64_t layers = count / size;
    const int64_t index = std::clamp<int64_t>(*layer.typed_data(), 0, layers - 1);
    const auto* data = static_cast<const uint8_t*>(buffer->untyped_data()) +
                       index * (buffer->size_bytes() / layers);
    if (i == 0) p.w = data;
    if (i == 1) p.scales = data, p.scale_type = type;
    if (i == 2) p.zeros = reinterpret_cast<const int8_t*>(data);
  }
  if (p.groups == 1 && p.scale_type == Type::kFloat32 && !p.zeros) {
    p.column_scales = static_cast<const float*>(std::exchange(p.scales, nullptr));
    p.scale_type = Type::kNone;
  }
  if (is_unsigned && !nibbles && p.scales && !p.zeros) {
    return Refusal("grouped uint8 codes need zero points");
  }
  if (nibbles && p.zeros && !std::all_of(levels.begin(), levels.end(), IsWhole)) {
    return Refusal("only integer codes take zero points");
  }
  if (p.integer && p.scales && !nibbles) return Refusal("grouped 8-bit codes need a float input");
  p.fetching = FetchingFor(p, os[0], pool.num_threads());
  MultiplyAll(ForProblem(*kernels, p), p, os[0], PoolOf(pool));
  return ffi::Error::Success();
}

ffi::Error QuantizeRows(ffi::ThreadPool pool, ffi::Buffer<ffi::F32> x,
                        ffi::ResultBuffer<ffi::S8> codes, ffi::ResultBuffer<ffi::F32> scales) {
  const size_t rows = scales->element_count(), size = x.element_count();
  if (!(FindKernels("avx2") || FindKernels("neon")) || rows == 0 || size == 0 || size % rows ||
      codes->element_count() != size) {
    return Refusal("these rows cannot be quantized natively");
  }
  QuantizeAll(x.typed_data(), rows, size / rows, codes->typed_data(), scales->typed_data(),
              PoolOf(pool));
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxquant

#pragma GCC visibility push(default)

// Raised, here and in native.py, whenever the handler's contract changes.
extern "C" int JaxquantAbi() { return 3; }

extern "C" int JaxquantCanRun(const char* name) { return jaxquant::FindKernels(name).has_value(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantDot, jaxquant::Dot,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::BufferR0<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<bool>("transposed")
                                  .Attr<bool>("is_unsigned")
                                  .Attr<bool>("quantize")
                                  .Attr<int64_t>("group_shift")
                                  .Attr<xla::ffi::Span<const float>>("levels"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxquantQuantizeRows, jaxquant::QuantizeRows,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Ret<xla::ffi::Buffer<xla::ffi::S8>>()
                                  .Ret<xla::ffi::Buffer<xla::ffi::F32>>());

#pragma GCC visibility pop
