#include "dispatch/overlap.h"

#include "dispatch/layout.h"

namespace ne {
namespace {

// The memory that a tensor covers, in bytes. Addresses rather than storages are compared, because
// two storages can share memory, as those from NumPy or DLPack may.
struct Footprint {
  struct Dim {
    int64_t step, size;
    bool operator==(const Dim& other) const { return step == other.step && size == other.size; }
  };

  explicit Footprint(const at::Tensor& tensor)
      : start(reinterpret_cast<intptr_t>(tensor.const_data_ptr())), item(tensor.element_size()) {
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      if (tensor.size(d) > 1) dims.push_back({tensor.stride(d) * item, tensor.size(d)});
    }
  }

  // The number of bytes from the first element to the end of the last. With a period, every step
  // counts modulo that period.
  int64_t extent(int64_t period = 0) const {
    int64_t bytes = item;
    for (const Dim& dim : dims) bytes += (dim.size - 1) * (period ? dim.step % period : dim.step);
    return bytes;
  }

  int64_t start, item;
  Dims<Dim> dims;
};

// Whether a and b occupy separate parts of every `period` bytes. Two channel slices of one buffer
// do: they interleave, but take different places in every sample or pixel.
bool apart_in_every_period(const Footprint& a, const Footprint& b, int64_t period) {
  const int64_t gap = ((b.start - a.start) % period + period) % period;
  return a.extent(period) <= gap && gap + b.extent(period) <= period;
}

// Whether broadcasting puts each of the input's dimensions on the same one of the output.
bool aligns_with(const at::Tensor& out, const at::Tensor& input) {
  return input.dim() <= out.dim() && input.sizes() == out.sizes().slice(out.dim() - input.dim());
}

}  // namespace

Overlap overlap_of(const at::Tensor& out, const at::Tensor& input) {
  if (out.numel() == 0 || input.numel() == 0 || out.device() != input.device()) {
    return Overlap::kNone;
  }
  const Footprint a(out), b(input);
  if (a.start + a.extent() <= b.start || b.start + b.extent() <= a.start) return Overlap::kNone;
  if (a.start == b.start && a.item == b.item && a.dims == b.dims && aligns_with(out, input)) {
    return Overlap::kSame;
  }
  for (const Footprint::Dim& dim : a.dims) {
    if (apart_in_every_period(a, b, dim.step)) return Overlap::kNone;
  }
  const bool dense = out.is_non_overlapping_and_dense() && input.is_non_overlapping_and_dense();
  return dense ? Overlap::kCertain : Overlap::kUnknown;
}

bool has_distinct_elements(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return true;
  Footprint footprint(tensor);
  std::sort(footprint.dims.begin(), footprint.dims.end(),
            [](const auto& a, const auto& b) { return a.step < b.step; });
  int64_t extent = footprint.item;
  for (const Footprint::Dim& dim : footprint.dims) {
    if (dim.step < extent) return false;
    extent += (dim.size - 1) * dim.step;
  }
  return true;
}

}  // namespace ne
