// What the host's plain copy shares with its codec.
#pragma once
#include "plan.h"

namespace pdt {

// Where a chunk's slice lies in the pool. `row` is the chunk's, in the plan.
inline char* slice_of(const PdtCopy& copy, const int32_t* row) {
  return reinterpret_cast<char*>(copy.pool.address + row[kPage] * copy.pool.page_bytes +
                                 copy.offset);
}

// Moves a range of a slice between the cache and `buffer`, and returns the sum of its terms.
// `begin` is a multiple of 8.
uint64_t move_range(const PdtCopy& copy, const Plan& plan, const int32_t* row, int64_t begin,
                    int64_t bytes, char* buffer);

// As pdt_host_copy, for a copy that is compressed.
void copy_compressed(const PdtCopy& copy, const Plan& plan, uint64_t* results);

}  // namespace pdt
