// Checks a call, and reduces it to what the host and CUDA kernels both work from.
#pragma once
#include <algorithm>
#include <vector>

#include "api.h"

namespace pdt {

// A chunk's row in the table: its page, its token count, how far into its first block it starts,
// and then its block ids, which for a state are those of the region's layers. They are copied, so
// the ids that were checked are the ids that are used.
enum : int { kPage, kTokens, kLead, kIds };
constexpr int32_t kSkipped = -1;  // in place of the id of a block before first_token

struct Plan {
  std::vector<int32_t> table;
  int64_t row_words;
  int64_t cell_bytes;
  int64_t token_bytes;  // of all the region's layers and heads
  int64_t max_tokens;
  int64_t total_bytes;
  int64_t most_room;  // that any of its slices takes in a page

  const int32_t* row(int64_t j) const { return table.data() + j * row_words; }
  int64_t slice_bytes(int64_t j) const { return row(j)[kTokens] * token_bytes; }
  int64_t room(int64_t j) const { return std::min(slice_bytes(j), most_room); }
};

Plan make_plan(const PdtCopy& copy);
// What a slice of `bytes` may take of a codec's room. Fails if that is too little.
int64_t checked_room(int64_t bytes, int64_t room);
void check_scan(const PdtScan& scan);

inline const int64_t* pages_of(const PdtScan& scan) {
  return reinterpret_cast<const int64_t*>(&scan + 1);
}
inline const int64_t* lengths_of(const PdtScan& scan) { return pages_of(scan) + scan.count; }

}  // namespace pdt
