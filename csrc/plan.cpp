#include "plan.h"

#include <algorithm>

#include "codec.h"
#include "status.h"

#define REQUIRE(condition, ...) \
  if (!(condition)) fail(PDT_USAGE, __VA_ARGS__)

namespace pdt {
namespace {

// The kernels index one head of one chunk, and the pages of a pool, with 31 bits.
constexpr int64_t kIndexLimit = INT32_MAX;

bool within(int64_t first, int64_t count, int64_t size) {
  return first >= 0 && count > 0 && first <= size && count <= size - first;
}

void check_page(const PdtPool& pool, int64_t page) {
  REQUIRE(page >= 0 && page < std::min(pool.pages, kIndexLimit),
          "page %ld is outside the pool, which has %ld pages", page, pool.pages);
}

void check_distinct(const int64_t* pages, int64_t count) {
  if (count < 2) return;
  std::vector<int64_t> sorted(pages, pages + count);
  std::sort(sorted.begin(), sorted.end());
  auto twice = std::adjacent_find(sorted.begin(), sorted.end());
  REQUIRE(twice == sorted.end(), "page %ld is named twice; give each chunk its own page", *twice);
}

int32_t checked_id(const PdtCopy& copy, int64_t at) {
  int32_t id = copy.block_ids[at];
  REQUIRE(id >= 0 && id < copy.cache->num_blocks,
          "block id %d (block_ids[%ld]) is outside the cache, which has %ld blocks", id, at,
          copy.cache->num_blocks);
  return id;
}

void fill_row(const PdtCopy& copy, int64_t chunk, int32_t* row) {
  const PdtCache& cache = *copy.cache;
  int64_t start = chunk * copy.chunk_tokens;
  int64_t tokens = std::min(copy.chunk_tokens, copy.end_token - start);
  row[kTokens] = int32_t(tokens);
  row[kLead] = int32_t(start % cache.block_size);
  if (cache.by_layer) {
    for (int64_t layer = 0; layer < copy.layers; ++layer)
      row[kIds + layer] = checked_id(copy, copy.first_layer + layer);
    return;
  }
  int64_t first = start / cache.block_size, last = (start + tokens - 1) / cache.block_size;
  REQUIRE(last < copy.num_block_ids,
          "chunk %ld needs %ld block ids (blocks of %ld tokens), but block_ids has %ld", chunk,
          last + 1, cache.block_size, copy.num_block_ids);
  int64_t skipped = copy.first_token / cache.block_size;
  for (int64_t at = first; at <= last; ++at)
    row[kIds + at - first] = at < skipped ? kSkipped : checked_id(copy, at);
}

}  // namespace

int64_t checked_room(int64_t bytes, int64_t room) {
  REQUIRE(bytes >= 0 && bytes <= codec::kMostBytes,
          "a slice of %ld bytes is too large to compress; use smaller chunks", bytes);
  int64_t least = codec::Areas(bytes, bytes).escapes;
  REQUIRE(room >= least, "a slice of %ld bytes compresses to %ld at best, not to %ld", bytes, least,
          room);
  return std::min(bytes, room);
}

Plan make_plan(const PdtCopy& copy) {
  const PdtCache& cache = *copy.cache;
  REQUIRE(within(copy.first_layer, copy.layers, cache.num_layers),
          "the region's %ld layers from layer %ld do not lie within the cache's %ld", copy.layers,
          copy.first_layer, cache.num_layers);
  REQUIRE(within(copy.first_head, copy.heads, cache.heads),
          "the region's %ld heads from head %ld do not lie within the cache's %ld", copy.heads,
          copy.first_head, cache.heads);
  REQUIRE(copy.first_token >= 0 && copy.end_token >= 0,
          "first_token (%ld) and end_token (%ld) must not be negative", copy.first_token,
          copy.end_token);
  REQUIRE(!cache.by_layer ||
              (copy.num_block_ids == cache.num_layers && copy.end_token <= cache.block_size),
          "a state takes a block id for each of its %ld layers, and has %ld rows",
          cache.num_layers, cache.block_size);

  Plan plan{};
  plan.cell_bytes = cache.parts * cache.part_bytes;
  plan.token_bytes = copy.layers * copy.heads * plan.cell_bytes;
  int64_t longest = std::min(copy.chunk_tokens, copy.end_token);
  REQUIRE(longest <= kIndexLimit / plan.cell_bytes - cache.block_size,
          "one head of a chunk of %ld tokens takes 2 GiB or more; use smaller chunks", longest);
  int64_t most_blocks = (longest + 2 * cache.block_size - 2) / cache.block_size;
  plan.row_words = kIds + (cache.by_layer ? copy.layers : most_blocks);
  plan.table.resize(copy.count * plan.row_words);

  const int64_t* chunks = reinterpret_cast<const int64_t*>(&copy + 1);
  const int64_t* pages = chunks + copy.count;
  int64_t num_chunks = copy.end_token ? (copy.end_token - 1) / copy.chunk_tokens + 1 : 0;
  for (int64_t j = 0; j < copy.count; ++j) {
    REQUIRE(chunks[j] >= 0 && chunks[j] < num_chunks,
            "there is no chunk %ld: end_token %ld makes %ld chunks", chunks[j], copy.end_token,
            num_chunks);
    REQUIRE(j == 0 || chunks[j] > chunks[j - 1], "chunks must rise, but %ld follows %ld",
            chunks[j], chunks[j - 1]);
    check_page(copy.pool, pages[j]);
    int32_t* row = plan.table.data() + j * plan.row_words;
    row[kPage] = int32_t(pages[j]);
    fill_row(copy, chunks[j], row);
    int64_t room = plan.slice_bytes(j);
    if (copy.codec_room) room = checked_room(room, copy.codec_room);
    REQUIRE(within(copy.offset, room, copy.pool.page_bytes),
            "the region's %ld bytes at offset %ld do not fit a page of %ld bytes", room,
            copy.offset, copy.pool.page_bytes);
    plan.most_room = std::max(plan.most_room, room);
    plan.max_tokens = std::max<int64_t>(plan.max_tokens, row[kTokens]);
    plan.total_bytes += plan.slice_bytes(j);
  }
  if (!copy.unpack) check_distinct(pages, copy.count);
  return plan;
}

void check_scan(const PdtScan& scan) {
  for (int64_t j = 0; j < scan.count; ++j) {
    check_page(scan.pool, pages_of(scan)[j]);
    int64_t length = lengths_of(scan)[j];
    REQUIRE(length >= 0 && length <= scan.pool.page_bytes,
            "a length of %ld bytes does not fit a page of %ld bytes", length,
            scan.pool.page_bytes);
  }
}

}  // namespace pdt
