// Assigns documents to rows of a fixed length: each goes into the first row that still has room for it.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>
#include <vector>

namespace {

at::Tensor first_fit(const at::Tensor& lengths, int64_t capacity) {
  TORCH_CHECK(lengths.dim() == 1 && lengths.scalar_type() == at::kLong, "lengths must be a vector of int64");
  const auto length_of = lengths.accessor<const int64_t, 1>();
  at::Tensor rows = at::empty_like(lengths);
  auto row_of = rows.accessor<int64_t, 1>();

  // A binary tree over the rows. Each node has the most room of any row beneath it.
  const size_t leaves = std::bit_ceil(static_cast<size_t>(lengths.numel()));
  std::vector<int64_t> room(2 * leaves, capacity);
  for (int64_t document = 0; document < lengths.numel(); ++document) {
    const int64_t length = length_of[document];
    TORCH_CHECK(0 <= length && length <= capacity, "a document of ", length, " tokens fits no row of ", capacity);
    size_t node = 1;
    while (node < leaves) node = 2 * node + (room[2 * node] < length);
    row_of[document] = node - leaves;
    room[node] -= length;
    while (node /= 2) room[node] = std::max(room[2 * node], room[2 * node + 1]);
  }
  return rows;
}

}  // namespace

TORCH_LIBRARY_IMPL(fsdp_factory, CPU, library) { library.impl("first_fit", first_fit); }
