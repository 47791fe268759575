// Many rows of int8 times 8-bit codes, on AMX. The weight is unpacked a panel at a time, as for
// VNNI.
#include "amx.h"

#include "avx512_vnni.h"
#include "unpack.h"

namespace jaxquant {
namespace {

// In strips of one vector, 16 steps of a panel are a whole matrix register.
struct Isa : Avx512Vnni {
  static constexpr int kTileVecs = 1;
};
using Bytes = IntegerBytes<Isa>;

// A pass multiplies two bands of x's rows by a panel, two vectors of columns at a time. All bands
// have one height, so that the registers keep their shapes; the last ones overlap to fit.
class MatrixPanels : Unpacker<Isa, Bytes> {
  // The registers: four of sums, two for the bands and two for the columns.
  enum { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kUpper, kLower, kLeft, kRight };
  static constexpr int64_t kSide = 16;
  // Panels are deep, since storing sums is slow, and take long runs of the weight's stored rows.
  static constexpr int64_t kQuads = 256, kVecs = 16, kTransposedQuads = 1024, kTransposedVecs = 2;
  static constexpr int64_t kPanelSize = (kQuads + 1) * kVecs;
  static_assert((kTransposedQuads + 1) * kTransposedVecs <= kPanelSize);
  static_assert(kMaxRows % (2 * kSide) == 0 && kDepthUnit % (4 * kSide) == 0);
  static_assert(kPanelSize * kBytes + 4 * kMaxRows * kMaxPanelCols <= kScratchBytes);
  static_assert(kPanelSize * kBytes + 4 * (kFewRows + kSide) * kMaxStripCols <= kScratchBytes);

 public:
  MatrixPanels(const Problem& p, const Block& b, void* scratch)
      : Unpacker(p, b, scratch),
        passes_(CeilDiv(rows_, 2 * kSide)),
        height_(CeilDiv(rows_, 2 * passes_)),
        all_vecs_(CeilDiv(cols_, kBytes) * 4),
        totals_(static_cast<Ints*>(scratch) + kPanelSize) {}

  void Run() const {
    MatrixShapes shapes;
    for (int i = 0; i <= kRight; ++i) {
      shapes.bytes[i] = kBytes, shapes.rows[i] = i < kLeft ? height_ : kSide;
    }
    Amx::Configure(shapes);
    for (Panel panel = PanelAt(0, 0); panel.quads > 0 && panel.vecs > 0; panel = After(panel)) {
      const int64_t end = panel.first + panel.quads;
      Unpack(panel, panel.col + panel.vecs * kLanes <= cols_ && 4 * end <= bytes_);
      MultiplyPanel(panel);
    }
    Amx::Release();
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t band = row / height_;
      this->WriteRow(row, [&](int64_t vec) { return Totals(band, vec)[row - FirstRow(band)]; });
    }
  }

 private:
  Panel PanelAt(int64_t first, int64_t col) const {
    const int64_t quads = transposed_ ? kTransposedQuads : kQuads;
    const int64_t vecs = Min(transposed_ ? kTransposedVecs : kVecs, all_vecs_ - col / kLanes);
    // The spare step keeps strips from sharing cache sets.
    return {first, Min(quads, end_ - first), col, vecs, quads + 1, totals_ - kPanelSize, {}, {}};
  }

  // Panels go in the order of memory.
  Panel After(const Panel& panel) const {
    const int64_t below = panel.first + panel.quads, beside = panel.col + panel.vecs * kLanes;
    if (transposed_) return below < end_ ? PanelAt(below, panel.col) : PanelAt(0, beside);
    return beside < all_vecs_ * kLanes ? PanelAt(panel.first, beside) : PanelAt(below, 0);
  }

  JQ_INLINE int64_t FirstRow(int64_t band) const { return Min(band * height_, rows_ - height_); }
  JQ_INLINE Ints* Totals(int64_t band, int64_t vec) const {
    return totals_ + (band * all_vecs_ + vec) * height_;
  }

  // Meanwhile it fetches the next panel of an (n, k) weight. That of a (k, n) one would not stay
  // in the cache, since its many rows share a few sets.
  void MultiplyPanel(const Panel& panel) const {
    const Panel next = After(panel);
    Prefetcher<1> ahead(w_, next.col * w_stride_ + 4 * next.first, 4 * next.quads, w_stride_,
                        fetching_);
    const int64_t lines = transposed_ ? CeilDiv(2 * kLanes, passes_) : 0;
    const int64_t x_stride = 4 * x_.stride(), quads = panel.quads;
    for (int64_t band = 0; band < 2 * passes_; band += 2) {
      const uint32_t* upper = x_.Planes(FirstRow(band)) + panel.first;
      const uint32_t* lower = x_.Planes(FirstRow(band + 1)) + panel.first;
      for (int64_t v = 0, vec = panel.col / kLanes; v < panel.vecs; v += 2, vec += 2) {
        Ints* const sums[] = {Totals(band, vec), Totals(band, vec + 1), Totals(band + 1, vec),
                              Totals(band + 1, vec + 1)};
        Start<kUpperLeft>(panel, sums), Start<kUpperRight>(panel, sums);
        Start<kLowerLeft>(panel, sums), Start<kLowerRight>(panel, sums);
        const Ints *left = panel.planes + panel.At(0, v), *right = left + panel.steps;
        // What the last step finds past the panel's end meets zeros of x.
        for (int64_t q = 0; q < quads; q += kSide) {
          Amx::Load<kLeft>(left + q, kBytes), Amx::Load<kUpper>(upper + q, x_stride);
          Amx::Load<kLower>(lower + q, x_stride), Amx::Load<kRight>(right + q, kBytes);
          Amx::Mac<kUpperLeft, kUpper, kLeft>(), Amx::Mac<kLowerLeft, kLower, kLeft>();
          Amx::Mac<kUpperRight, kUpper, kRight>(), Amx::Mac<kLowerRight, kLower, kRight>();
          for (int64_t i = 0; i < lines; ++i) ahead.Next();
        }
        Finish<kUpperLeft>(sums), Finish<kLowerLeft>(sums);
        Finish<kUpperRight>(sums), Finish<kLowerRight>(sums);
      }
    }
  }

  template <int kSums>
  static JQ_INLINE void Start(const Panel& panel, Ints* const sums[4]) {
    panel.first == 0 ? Amx::Zero<kSums>() : Amx::Load<kSums>(sums[kSums], kBytes);
  }
  template <int kSums>
  static JQ_INLINE void Finish(Ints* const sums[4]) {
    Amx::Store<kSums>(sums[kSums], kBytes);
  }

  int64_t passes_, height_, all_vecs_;
  Ints* totals_;
};

int64_t Prepare(const Problem& p, int64_t row, void* scratch) {
  return Rows<Isa, Bytes>(p, 0).Prepare(p, row, scratch);
}

void Multiply(const Problem& p, const Block& b, void* scratch) {
  MatrixPanels(p, b, scratch).Run();
}

}  // namespace

const Kernel kAmx{Prepare, Multiply};

}  // namespace jaxquant
