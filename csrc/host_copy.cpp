// Pack, unpack and checksum in host memory.
#include "host_copy.h"

#include <algorithm>
#include <cstring>

#include "checksum.h"
#include "host_simd.h"
#include "host_workers.h"
#include "status.h"

namespace pdt {
namespace {

constexpr int64_t kBypassBytes = 4 << 20;  // a larger copy would only evict the engine's data
constexpr int64_t kStageBytes = 16 << 10;  // stays in the first-level cache
constexpr int64_t kScanBytes = 256 << 10;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
void add(uint64_t& sum, uint64_t part) { __atomic_fetch_add(&sum, part, __ATOMIC_RELAXED); }

bool has_whole_words(const PdtCache& cache) {
  return cache.run_bytes == cache.part_bytes && cache.run_bytes % 8 == 0;
}

// Where a token of the chunk starts in the cache, or null if its block is skipped.
char* cell_of(const PdtCopy& copy, const int32_t* row, int64_t layer, int64_t head, int64_t token) {
  const PdtLayer& strides = copy.cache->layers[copy.first_layer + layer];
  uint32_t at = uint32_t(row[kLead] + token), block_size = uint32_t(copy.cache->block_size);
  int32_t id = row[kIds + at / block_size + layer * copy.cache->by_layer];
  if (id == kSkipped) return nullptr;
  return reinterpret_cast<char*>(strides.base + id * strides.block +
                                 at % block_size * strides.token +
                                 (copy.first_head + head) * strides.head);
}

// One layer of one chunk, where every run is whole words.
uint64_t move_layer(const PdtCopy& copy, const Plan& plan, const int32_t* row, int64_t layer) {
  const PdtCache& cache = *copy.cache;
  const PdtLayer& strides = cache.layers[copy.first_layer + layer];
  const Loops& loop = loops();
  char* slice = slice_of(copy, row);
  int64_t tokens = row[kTokens];
  auto offset_of = [&](int64_t head, int64_t token) {
    return ((layer * copy.heads + head) * tokens + token) * plan.cell_bytes;
  };

  Tile tile{};
  tile.parts = cache.parts;
  tile.run_bytes = cache.part_bytes;
  tile.token_stride = strides.token;
  tile.part_stride = strides.part;
  tile.bypass_cache = plan.total_bytes >= kBypassBytes;
  uint64_t sum = 0;
  for (int64_t token = 0; token < tokens; token += tile.tokens) {
    tile.tokens = std::min(tokens - token,
                           cache.block_size - (row[kLead] + token) % cache.block_size);
    for (int64_t head = 0; head < copy.heads; ++head) {
      int64_t offset = offset_of(head, token);
      tile.packed = slice + offset;
      tile.paged = cell_of(copy, row, layer, head, token);
      tile.first_word = offset / 8;
      if (!tile.paged) {
        int64_t bytes = tile.tokens * plan.cell_bytes;
        if (!copy.unpack) memset(tile.packed, 0, bytes);
        sum += loop.scan(tile.packed, bytes, tile.first_word);
        continue;
      }
      int64_t next_head = head + 1 < copy.heads ? head + 1 : 0;
      int64_t next_token = next_head ? token : std::min(token + tile.tokens, tokens - 1);
      if (copy.unpack) {
        tile.ahead = offset_of(next_head, next_token) - offset;
        sum += loop.unpack(tile);
      } else {
        tile.ahead = cell_of(copy, row, layer, next_head, next_token) - tile.paged;
        sum += loop.pack(tile);
      }
    }
  }
  finish_stores();
  return sum;
}

// As move_range, where every run is whole words.
uint64_t move_words(const PdtCopy& copy, const Plan& plan, const int32_t* row, int64_t begin,
                    int64_t bytes, char* buffer) {
  const PdtCache& cache = *copy.cache;
  int64_t tokens = row[kTokens], last_cell = tokens * copy.layers * copy.heads - 1;
  auto paged_at = [&](int64_t cell) {
    int64_t plane = cell / tokens;
    return cell_of(copy, row, plane / copy.heads, plane % copy.heads, cell % tokens);
  };
  uint64_t sum = 0;
  for (int64_t done = 0, moved; done < bytes; done += moved) {
    int64_t cell = (begin + done) / plan.cell_bytes, within = (begin + done) % plan.cell_bytes;
    int64_t token = cell % tokens, left = bytes - done;
    const PdtLayer& strides = cache.layers[copy.first_layer + cell / tokens / copy.heads];
    Tile tile{};
    if (within || left < plan.cell_bytes) {  // the range begins or ends inside this cell
      tile.tokens = tile.parts = 1;
      tile.run_bytes = std::min(left, cache.part_bytes - within % cache.part_bytes);
    } else {
      tile.tokens = std::min({left / plan.cell_bytes, tokens - token,
                              cache.block_size - (row[kLead] + token) % cache.block_size});
      tile.parts = cache.parts;
      tile.run_bytes = cache.part_bytes;
    }
    moved = tile.tokens * tile.parts * tile.run_bytes;
    tile.packed = buffer + done;
    tile.first_word = (begin + done) / 8;
    char* paged = paged_at(cell);
    if (!paged) {
      if (!copy.unpack) memset(tile.packed, 0, moved);
      sum += loops().scan(tile.packed, moved, tile.first_word);
      continue;
    }
    tile.paged = paged + within / cache.part_bytes * strides.part + within % cache.part_bytes;
    tile.token_stride = strides.token;
    tile.part_stride = strides.part;
    tile.bypass_cache = copy.unpack && plan.total_bytes >= kBypassBytes;
    // The next range is likely to be as long as this one, and to follow it.
    int64_t next_cell = std::min(cell + bytes / plan.cell_bytes, last_cell);
    if (!copy.unpack) tile.ahead = uintptr_t(paged_at(next_cell)) - uintptr_t(paged);
    sum += copy.unpack ? loops().unpack(tile) : loops().pack(tile);
  }
  return sum;
}

// As move_range, for any other layout: words straddle runs, so the buffer is summed afterwards.
uint64_t move_runs(const PdtCopy& copy, const int32_t* row, int64_t begin, int64_t bytes,
                   char* stage) {
  const PdtCache& cache = *copy.cache;
  int64_t tokens = row[kTokens];
  for (int64_t done = 0; done < bytes;) {
    int64_t index = (begin + done) / cache.part_bytes, within = (begin + done) % cache.part_bytes;
    int64_t cell = index / cache.parts, plane = cell / tokens, layer = plane / copy.heads;
    int64_t end = std::min(bytes, done + cache.part_bytes - within);
    char* paged = cell_of(copy, row, layer, plane % copy.heads, cell % tokens);
    if (!paged) {
      if (!copy.unpack) memset(stage + done, 0, end - done);
      done = end;
      continue;
    }
    const PdtLayer& strides = cache.layers[copy.first_layer + layer];
    paged += index % cache.parts * strides.part + within / cache.run_bytes * strides.element;
    for (int64_t skip = within % cache.run_bytes; done < end; skip = 0, paged += strides.element) {
      int64_t count = std::min(cache.run_bytes - skip, end - done);
      copy.unpack ? memcpy(paged + skip, stage + done, count)
                  : memcpy(stage + done, paged + skip, count);
      done += count;
    }
  }
  return loops().scan(stage, bytes, begin / 8);
}

// A stretch of a slice in such a layout, through a buffer that no one else writes.
uint64_t move_stretch(const PdtCopy& copy, const Plan& plan, const int32_t* row, int64_t begin) {
  int64_t bytes = std::min(kStageBytes, row[kTokens] * plan.token_bytes - begin);
  if (bytes <= 0) return 0;
  alignas(64) char stage[kStageBytes];
  char* packed = slice_of(copy, row) + begin;
  if (copy.unpack) memcpy(stage, packed, bytes);
  uint64_t sum = move_runs(copy, row, begin, bytes, stage);
  if (!copy.unpack) memcpy(packed, stage, bytes);
  return sum;
}

void copy_all(const PdtCopy& copy, uint64_t* sums) {
  Plan plan = make_plan(copy);
  if (copy.codec_room) return copy_compressed(copy, plan, sums);
  for (int64_t j = 0; j < copy.count; ++j) sums[j] = length_term(plan.slice_bytes(j));
  bool whole_words = has_whole_words(*copy.cache);
  int64_t each =
      whole_words ? copy.layers : divide_up(plan.max_tokens * plan.token_bytes, kStageBytes);
  parallel_for(copy.count * each, plan.total_bytes, [&](int64_t item) {
    const int32_t* row = plan.row(item / each);
    add(sums[item / each], whole_words ? move_layer(copy, plan, row, item % each)
                                       : move_stretch(copy, plan, row, item % each * kStageBytes));
  });
}

void scan_all(const PdtScan& scan, uint64_t* sums) {
  check_scan(scan);
  const int64_t *pages = pages_of(scan), *lengths = lengths_of(scan);
  int64_t each = 0, total = 0;
  for (int64_t j = 0; j < scan.count; ++j) {
    sums[j] = length_term(lengths[j]);
    each = std::max(each, divide_up(lengths[j], kScanBytes));
    total += lengths[j];
  }
  parallel_for(scan.count * each, total, [&](int64_t item) {
    int64_t j = item / each, begin = item % each * kScanBytes;
    if (begin >= lengths[j]) return;
    auto page = reinterpret_cast<const char*>(scan.pool.address + pages[j] * scan.pool.page_bytes);
    add(sums[j], loops().scan(page + begin, std::min(kScanBytes, lengths[j] - begin), begin / 8));
  });
}

}  // namespace

uint64_t move_range(const PdtCopy& copy, const Plan& plan, const int32_t* row, int64_t begin,
                    int64_t bytes, char* buffer) {
  return has_whole_words(*copy.cache) ? move_words(copy, plan, row, begin, bytes, buffer)
                                      : move_runs(copy, row, begin, bytes, buffer);
}

}  // namespace pdt

int pdt_host_copy(const PdtCopy* copy, uint64_t* sums) {
  return pdt::guarded([&] { pdt::copy_all(*copy, sums); });
}

int pdt_host_scan(const PdtScan* scan, uint64_t* sums) {
  return pdt::guarded([&] { pdt::scan_all(*scan, sums); });
}

int pdt_check_copy(const PdtCopy* copy) {
  return pdt::guarded([&] { pdt::make_plan(*copy); });
}

int pdt_check_scan(const PdtScan* scan) {
  return pdt::guarded([&] { pdt::check_scan(*scan); });
}
