// Pack and unpack through the codec, in host memory. Each tile passes through a buffer that stays
// in the first-level cache, so memory is read once and written once. A slice is one thread's work,
// since each tile's escapes follow the last one's.
#include <algorithm>
#include <cstring>

#include "codec.h"
#include "host_copy.h"
#include "host_simd.h"
#include "host_workers.h"
#include "status.h"

namespace pdt {
namespace {

using namespace codec;

// Adds the terms to `sum`, and returns the length: the raw one if the slice does not fit its room.
int64_t pack_slice(const PdtCopy& copy, const Plan& plan, int64_t j, uint64_t& sum) {
  const int32_t* row = plan.row(j);
  const Areas areas(plan.slice_bytes(j), plan.room(j));
  char* slice = slice_of(copy, row);
  alignas(64) char raw[kTileBytes], escapes[kTileValues];
  uint32_t used = 0;
  for (int64_t tile = 0; tile < areas.tiles; ++tile) {
    sum += move_range(copy, plan, row, tile * kTileBytes, kTileBytes, raw);
    char* bases = slice + areas.bases + tile * kColumns;
    uint32_t count = loops().compress(raw, slice + tile * kBodyBytes, bases, escapes);
    memcpy(slice + areas.starts + 4 * tile, &used, 4);
    if (areas.fits(used + count)) memcpy(slice + areas.escapes + used, escapes, count);
    used += count;
  }
  int64_t whole = areas.raw_bytes - areas.tail_bytes;
  sum += move_range(copy, plan, row, whole, areas.tail_bytes, slice + areas.tail);
  if (areas.fits(used)) return areas.escapes + used;
  if (areas.may_stay_raw()) move_range(copy, plan, row, 0, areas.raw_bytes, slice);
  return areas.raw_bytes;
}

// Calls take(begin, bytes, raw) with each tile of a slice, and then with its tail.
template <class Take>
void decompress(const char* slice, const Areas& areas, Take take) {
  alignas(64) char raw[kTileBytes];
  for (int64_t tile = 0; tile < areas.tiles; ++tile) {
    uint32_t start;
    memcpy(&start, slice + areas.starts + 4 * tile, 4);
    uint32_t most = areas.escapes_inside(start, kTileValues);
    loops().decompress(raw, slice + tile * kBodyBytes, slice + areas.bases + tile * kColumns,
                       slice + areas.escapes + (most ? start : 0), most);
    take(tile * kTileBytes, kTileBytes, raw);
  }
  memcpy(raw, slice + areas.tail, areas.tail_bytes);
  take(areas.raw_bytes - areas.tail_bytes, areas.tail_bytes, raw);
}

void unpack_slice(const PdtCopy& copy, const Plan& plan, int64_t j, uint64_t& sum) {
  decompress(slice_of(copy, plan.row(j)), Areas(plan.slice_bytes(j), plan.room(j)),
             [&](int64_t begin, int64_t bytes, char* raw) {
               sum += move_range(copy, plan, plan.row(j), begin, bytes, raw);
             });
}

}  // namespace

void copy_compressed(const PdtCopy& copy, const Plan& plan, uint64_t* results) {
  // A tile's escapes follow those of the one before, so a slice is one thread's work.
  parallel_for(copy.count, plan.total_bytes, [&](int64_t j) {
    uint64_t sum = length_term(plan.slice_bytes(j));
    if (copy.unpack) unpack_slice(copy, plan, j, sum);
    if (!copy.unpack) results[copy.count + j] = pack_slice(copy, plan, j, sum);
    results[j] = sum;
    finish_stores();
  });
}

}  // namespace pdt

int pdt_host_decompress(char* to, int64_t bytes, const char* from, int64_t room) {
  return pdt::guarded([&] {
    pdt::decompress(from, pdt::codec::Areas(bytes, pdt::checked_room(bytes, room)),
                    [&](int64_t begin, int64_t count, char* raw) { memcpy(to + begin, raw, count); });
  });
}
