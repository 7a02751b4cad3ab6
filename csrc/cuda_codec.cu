// Pack and unpack through the codec, on a GPU. A warp takes a tile, and each thread one column.
//
// A block of eight warps learns where its escapes start from the counts of the blocks before it,
// within the same kernel. A second kernel packs raw the slices that did not shrink, so the host
// never waits to find out. To unpack, a warp reads its tile's start one tile ahead, and so can ask
// for the body and the escapes at once.
#include "codec.h"
#include "cuda_common.h"

namespace pdt {
namespace {

using namespace codec;

#define TARGET
using Vec = uint32_t;
using Lane = uint32_t;
#include "codec_words.inl"
#undef TARGET

// A thread's share of one row.
constexpr int kWords = kColumnBytes / 4;
struct alignas(kColumnBytes) Words {
  uint32_t at[kWords];
};

struct CodecArgs : Args {
  Divisor most_tokens, last_tokens;  // only a copy's last chunk can be shorter than the others
  uint32_t room;
  unsigned long long* lengths;
  // The next item to take, and then for each item its count of escapes plus one, once known.
  uint32_t* counters;
};
static_assert(sizeof(CodecArgs) <= 4096, "the limit on a kernel's parameters");

// One thread's view of one tile of a slice. The last tile may be the tail, or lie beyond it.
// `aligned` is for layouts in which a column's bytes move at once.
template <bool aligned>
struct Column {
  const CodecArgs& args;
  uint32_t chunk, row, tile, lane;
  Areas areas;
  char* slice;

  __device__ Column(const CodecArgs& args, uint32_t item)
      : args(args),
        chunk(args.items_per_chunk.divide(item)),
        row(chunk * args.row_words),
        tile((item - chunk * args.items_per_chunk.value) * kWarps + threadIdx.x / 32),
        lane(threadIdx.x % 32),
        areas(args.table(row + kTokens) * args.token_bytes, args.room),
        slice(args.pool + args.table(row + kPage) * args.page_bytes) {}

  __device__ bool is_whole() const { return tile < areas.tiles; }
  __device__ uint32_t within(int r) const { return r * kRowBytes + lane * kColumnBytes; }
  __device__ uint32_t raw_offset(int r) const { return tile * kTileBytes + within(r); }
  __device__ char* body(int r) const { return slice + tile * kBodyBytes + within(r); }
  __device__ char* base() const { return slice + areas.bases + tile * kColumns + lane; }
  __device__ char* start() const { return slice + areas.starts + 4 * tile; }
  __device__ uint32_t bytes_at(uint32_t offset) const {
    return offset < areas.raw_bytes ? min(areas.raw_bytes - offset, uint32_t(kColumnBytes)) : 0;
  }

  // Null if its block is skipped.
  __device__ char* paged(uint32_t offset) const {
    if constexpr (!aligned) return locate(args, row, offset);
    uint32_t cell = args.cell_vectors.divide(offset / kColumnBytes);
    uint32_t byte = offset - cell * args.cell_bytes, tokens = args.table(row + kTokens);
    uint32_t plane = tokens == args.most_tokens.value ? args.most_tokens.divide(cell)
                                                      : args.last_tokens.divide(cell);
    uint32_t layer = args.heads.divide(plane), head = plane - layer * args.heads.value;
    uint32_t token = args.table(row + kLead) + cell - plane * tokens;
    uint32_t block = args.block_size.divide(token), slot = token - block * args.block_size.value;
    int32_t id = args.table(row + kIds + block + layer * args.by_layer);
    const PdtLayer& strides = args.layers[layer];
    int64_t place = strides.base + uint32_t(id) * strides.block + slot * strides.token +
                    (args.first_head + head) * strides.head + byte +
                    (byte < args.part_bytes ? 0 : strides.part - args.part_bytes);
    return id == kSkipped ? nullptr : reinterpret_cast<char*>(place);
  }

  // `place` gives the address of each of `bytes` bytes, or null for a zero.
  template <class Place>
  __device__ Words read(uint32_t bytes, Place place) const {
    Words words{};
    if constexpr (aligned) {
      if (const char* from = place(0)) words = load<Words>(from);
    } else {
#pragma unroll 1
      for (uint32_t at = 0; at < bytes; ++at)
        if (const char* from = place(at)) words.at[at / 4] |= uint8_t(*from) << at % 4 * 8;
    }
    return words;
  }

  template <class Place>
  __device__ void write(uint32_t bytes, Place place, Words words) const {
    if constexpr (aligned) {
      if (char* to = place(0)) store(to, words);
    } else {
#pragma unroll 1
      for (uint32_t at = 0; at < bytes; ++at)
        if (char* to = place(at)) *to = char(words.at[at / 4] >> at % 4 * 8);
    }
  }

  __device__ Words read_cache(uint32_t offset, uint32_t bytes = kColumnBytes) const {
    return read(bytes, [&](uint32_t at) { return paged(offset + at); });
  }
  __device__ Words read_pool(const char* from, uint32_t bytes = kColumnBytes) const {
    return read(bytes, [&](uint32_t at) { return from + at; });
  }
  __device__ void write_cache(uint32_t offset, Words words, uint32_t bytes = kColumnBytes) const {
    write(bytes, [&](uint32_t at) { return paged(offset + at); }, words);
  }
  __device__ void write_pool(char* to, Words words, uint32_t bytes = kColumnBytes) const {
    write(bytes, [&](uint32_t at) { return to + at; }, words);
  }
};

__device__ uint64_t half_of(Words words, int half) {
  return half ? uint64_t(words.at[3]) << 32 | words.at[2] : uint64_t(words.at[1]) << 32 | words.at[0];
}

__device__ uint64_t terms_of(Words words, uint32_t offset, uint32_t bytes = kColumnBytes) {
  uint64_t key = key_at(offset / 8);
  return term(half_of(words, 0), key) + (bytes > 8 ? term(half_of(words, 1), key + kStep) : 0);
}

// Copies what the slice has of this tile as it is, to or from that offset in the pool's slice.
template <bool unpack, bool aligned>
__device__ uint64_t move_raw(const Column<aligned>& column, uint32_t place) {
  uint64_t sum = 0;
#pragma unroll 2
  for (int r = 0; r < kRows; ++r) {
    uint32_t offset = column.raw_offset(r), bytes = column.bytes_at(offset);
    if (!bytes) break;
    char* packed = column.slice + place + column.within(r);
    Words words = unpack ? column.read_pool(packed, bytes) : column.read_cache(offset, bytes);
    unpack ? column.write_cache(offset, words, bytes) : column.write_pool(packed, words, bytes);
    sum += terms_of(words, offset, bytes);
  }
  return sum;
}

// The top bits of a word's bytes, side by side.
__device__ uint32_t top_bits(uint32_t flags) { return (flags >> 7) * 0x01020408 >> 24; }

// From a thread's flags for each pair, where its first escape of each stands among the tile's.
// Returns how many the tile has. The whole warp calls it.
__device__ uint32_t place_escapes(const uint32_t* flags, uint32_t* firsts) {
  uint32_t lane = threadIdx.x % 32, total = 0;
#pragma unroll
  for (int pair = 0; pair < kPairs; pair += 2) {  // two counts share a word
    uint32_t own = __popc(flags[pair]) | __popc(flags[pair + 1]) << 16, through = own;
#pragma unroll
    for (uint32_t step = 1; step < 32; step *= 2) {
      uint32_t earlier = __shfl_up_sync(~0u, through, step);
      if (lane >= step) through += earlier;
    }
    uint32_t before = through - own, all = __shfl_sync(~0u, through, 31);
    firsts[pair] = total + (before & 0xFFFF);
    firsts[pair + 1] = total + (all & 0xFFFF) + (before >> 16);
    total += (all & 0xFFFF) + (all >> 16);
  }
  return total;
}

// Writes a whole tile's body and bases, and lists its escapes. Returns how many those are.
template <bool aligned>
__device__ uint32_t compress(const Column<aligned>& column, uint8_t* escapes, uint64_t& sum) {
  Words rows[kRows], exponents[kPairs];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r] = column.read_cache(column.raw_offset(r));
  uint32_t halves = 0;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    Words first = rows[2 * pair], second = rows[2 * pair + 1], rests;
    sum += terms_of(first, column.raw_offset(2 * pair));
    sum += terms_of(second, column.raw_offset(2 * pair + 1));
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      halves += wide_exponents(first.at[i]) + wide_exponents(second.at[i]);
      exponents[pair].at[i] = exponents_of(first.at[i], second.at[i]);
      rests.at[i] = rests_of(first.at[i], second.at[i]);
    }
    column.write_pool(column.body(pair), rests);
  }
  uint8_t base = base_of(halves * kHalves >> 16);
  *column.base() = char(base);

  uint32_t flags[kPairs] = {}, firsts[kPairs];
  Words code_rows[kCodeRows];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    uint32_t codes[kPairs], words[kCodeRows];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      codes[pair] = codes_of(exponents[pair].at[i], base * kBytes);
      flags[pair] |= top_bits(escape_flags(codes[pair])) << 4 * i;
    }
    pack_codes(codes, words);
#pragma unroll
    for (int r = 0; r < kCodeRows; ++r) code_rows[r].at[i] = words[r];
  }
#pragma unroll
  for (int r = 0; r < kCodeRows; ++r) column.write_pool(column.body(kPairs + r), code_rows[r]);

  uint32_t count = place_escapes(flags, firsts);
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    for (uint32_t bits = flags[pair], next = firsts[pair]; bits; bits &= bits - 1) {
      int byte = __ffs(bits) - 1;
      escapes[next++] = uint8_t(half_of(exponents[pair], byte / 8) >> byte % 8 * 8);
    }
  }
  return count;
}

// A thread's byte of its tile's start and the next one's, for `decompress` to put together.
template <bool aligned>
__device__ uint32_t read_starts(const Column<aligned>& column) {
  uint32_t byte = column.lane % 8;
  return column.tile + byte / 4 < column.areas.tiles ? uint8_t(column.start()[byte]) : 0;
}

// Copies `count` escapes from `start` on into `staged`, and returns where they begin there.
// It takes whole vectors, because PCIe limits the number of reads as well as their bytes.
template <bool aligned>
__device__ const uint8_t* stage_escapes(const Column<aligned>& column, uint32_t start,
                                        uint32_t count, Words* staged) {
  uint32_t first = column.areas.escapes + start;
  uint32_t skew = first % kColumnBytes, end = count ? skew + count : 0;
  for (uint32_t at = column.lane * kColumnBytes; at < end; at += kRowBytes) {
    const char* from = column.slice + (first - skew + at);
    Words* to = staged + at / kColumnBytes;
    if (aligned && first - skew + at + kColumnBytes <= column.areas.room) {
      *to = load<Words>(from);
    } else {
#pragma unroll 1
      for (uint32_t byte = 0; byte < min(end - at, uint32_t(kColumnBytes)); ++byte)
        reinterpret_cast<char*>(to)[byte] = from[byte];
    }
  }
  __syncwarp();
  return reinterpret_cast<const uint8_t*>(staged) + skew;
}

// `staged` is the warp's room for the tile's escapes.
//
// All of a tile is read at once. Over PCIe, a read that followed another would queue behind all
// other blocks' tiles. The blocks would then compute at the same time, and leave the link idle.
template <bool aligned>
__device__ uint64_t decompress(const Column<aligned>& column, uint32_t starts, Words* staged) {
  Words rests[kPairs], code_rows[kCodeRows], exponents[kPairs];
#pragma unroll
  for (int r = 0; r < kCodeRows; ++r) code_rows[r] = column.read_pool(column.body(kPairs + r));
  uint32_t bases = uint8_t(*column.base()) * kBytes;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) rests[pair] = column.read_pool(column.body(pair));
  starts <<= column.lane % 4 * 8;
  for (int step = 1; step < 4; step *= 2) starts |= __shfl_xor_sync(~0u, starts, step);
  uint32_t start = __shfl_sync(~0u, starts, 0), next_start = __shfl_sync(~0u, starts, 4);
  uint32_t likely = next_start > start ? min(next_start - start, uint32_t(kTileValues)) : 0;
  likely = column.areas.escapes_inside(start, likely);
  const uint8_t* escapes = stage_escapes(column, start, likely, staged);

  uint32_t flags[kPairs] = {}, firsts[kPairs];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    uint32_t codes[kPairs], words[] = {code_rows[0].at[i], code_rows[1].at[i], code_rows[2].at[i]};
    unpack_codes(words, codes);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      uint32_t escaped = escape_flags(codes[pair]);
      flags[pair] |= top_bits(escaped) << 4 * i;
      exponents[pair].at[i] = exponents_from(codes[pair], bases) & ~((escaped >> 7) * 0xFF);
    }
  }
  uint32_t inside = column.areas.escapes_inside(start, place_escapes(flags, firsts));
  if (inside > likely) stage_escapes(column, start, inside, staged);  // the last tile, or damage

  uint64_t sum = 0;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    uint64_t low = 0, high = 0;
    for (uint32_t bits = flags[pair], next = firsts[pair]; bits; bits &= bits - 1) {
      int byte = __ffs(bits) - 1;
      uint64_t escape = next < inside ? uint64_t(escapes[next++]) << byte % 8 * 8 : 0;
      low |= byte < 8 ? escape : 0;
      high |= byte < 8 ? 0 : escape;
    }
    Words first, second;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      uint32_t all = exponents[pair].at[i] | uint32_t((i < 2 ? low : high) >> i % 2 * 32);
      first.at[i] = first_row(all, rests[pair].at[i]);
      second.at[i] = second_row(all, rests[pair].at[i]);
    }
    uint32_t offset = column.raw_offset(2 * pair);
    column.write_cache(offset, first);
    column.write_cache(offset + kRowBytes, second);
    sum += terms_of(first, offset) + terms_of(second, offset + kRowBytes);
  }
  return sum;
}

// How many escapes the earlier tiles of this warp's slice have. The whole block calls it.
//
// It waits for the slice's earlier items. Items are drawn in order, so each of those is running,
// and tells its own count before it waits for any other.
__device__ uint32_t escapes_before(const CodecArgs& args, uint32_t item, uint32_t count) {
  __shared__ uint32_t counts[kWarps], earlier[kWarps];
  uint32_t warp = threadIdx.x / 32, sum = 0;
  volatile uint32_t* told = args.counters + 1;
  if (threadIdx.x % 32 == 0) counts[warp] = count;
  __syncthreads();
  if (threadIdx.x == 0) {
    uint32_t all = 1;
    for (int other = 0; other < kWarps; ++other) all += counts[other];
    told[item] = all;
  }
  __syncwarp();
  uint32_t first = args.items_per_chunk.divide(item) * args.items_per_chunk.value;
  for (uint32_t other = first + threadIdx.x; other < item; other += kThreads) {
    uint32_t theirs;
    while (!(theirs = told[other])) __nanosleep(40);
    sum += theirs - 1;
  }
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) earlier[warp] = sum;
  __syncthreads();
  sum = 0;
  for (uint32_t other = 0; other < kWarps; ++other)
    sum += earlier[other] + (other < warp ? counts[other] : 0);
  return sum;
}

template <bool aligned>
__global__ void __launch_bounds__(kThreads, 2) pack_tiles(const __grid_constant__ CodecArgs args) {
  __shared__ uint8_t staged[kWarps][kTileValues];
  __shared__ uint32_t item;
  for (uint32_t turn = blockIdx.x; turn < args.items; turn += gridDim.x) {
    if (threadIdx.x == 0) item = atomicAdd(args.counters, 1);
    __syncthreads();
    const Column<aligned> column(args, item);
    const Areas& areas = column.areas;
    uint8_t* escapes = staged[threadIdx.x / 32];
    uint64_t sum = column.is_whole() ? 0 : move_raw<false>(column, areas.tail);
    uint32_t count = column.is_whole() ? compress(column, escapes, sum) : 0;
    uint32_t start = escapes_before(args, item, count);
    if (column.is_whole() && column.lane < 4)
      column.start()[column.lane] = char(start >> 8 * column.lane);
    for (uint32_t at = column.lane; at < areas.escapes_inside(start, count); at += 32)
      column.slice[areas.escapes + start + at] = char(escapes[at]);
    if (column.tile + 1 == args.items_per_chunk.value * kWarps && column.lane == 0)
      args.lengths[column.chunk] =
          areas.fits(start + count) ? areas.escapes + start + count : areas.raw_bytes;
    add_up(sum, args.sums + column.chunk);
  }
}

// After pack_tiles, for the slices that did not shrink. Their checksums stand.
template <bool aligned>
__global__ void __launch_bounds__(kThreads) repack_raw(const __grid_constant__ CodecArgs args) {
  for (uint32_t item = blockIdx.x; item < args.items; item += gridDim.x) {
    const Column<aligned> column(args, item);
    if (args.lengths[column.chunk] == column.areas.raw_bytes && column.areas.may_stay_raw())
      move_raw<false>(column, column.tile * kTileBytes);
  }
}

template <bool aligned>
__global__ void __launch_bounds__(kThreads, 2)
    unpack_tiles(const __grid_constant__ CodecArgs args) {
  __shared__ Words staged[kWarps][kTileValues / kColumnBytes + 1];
  uint32_t ahead = read_starts(Column<aligned>(args, blockIdx.x));
  for (uint32_t item = blockIdx.x; item < args.items; item += gridDim.x) {
    uint32_t starts = ahead, next = item + gridDim.x;
    if (next < args.items) ahead = read_starts(Column<aligned>(args, next));
    const Column<aligned> column(args, item);
    uint64_t sum = column.is_whole() ? decompress(column, starts, staged[threadIdx.x / 32])
                                     : move_raw<true>(column, column.areas.tail);
    add_up(sum, args.sums + column.chunk);
  }
}

using Kernel = void (*)(CodecArgs);
const Kernel kPack[] = {pack_tiles<false>, pack_tiles<true>};
const Kernel kRepack[] = {repack_raw<false>, repack_raw<true>};
const Kernel kUnpack[] = {unpack_tiles<false>, unpack_tiles<true>};

int64_t items_each(const Plan& plan) {
  return divide_up(plan.max_tokens * plan.token_bytes, kWarps * kTileBytes);
}

}  // namespace

size_t codec_counter_bytes(const PdtCopy& copy, const Plan& plan) {
  return 4 * (1 + copy.count * items_each(plan));
}

void launch_codec(const Launch& launch, const PdtCopy& copy, const Plan& plan) {
  CodecArgs args{};
  bool aligned = describe(copy, plan, args) == kColumnBytes;
  if (aligned) args.cell_vectors = Divisor(plan.cell_bytes / kColumnBytes);
  args.most_tokens = Divisor(plan.max_tokens);
  args.last_tokens = Divisor(plan.table[plan.table.size() - plan.row_words + kTokens]);
  args.room = uint32_t(plan.most_room);
  args.lengths = launch.sums + copy.count;
  args.counters = launch.counters;
  if (copy.unpack) return start(kUnpack[aligned], launch, args, copy.count, items_each(plan), true);
  for (Kernel kernel : {kPack[aligned], kRepack[aligned]})
    start(kernel, launch, args, copy.count, items_each(plan), false);
}

void load_codec_kernels() {
  cudaFuncAttributes ignored;
  for (Kernel kernel : {kPack[0], kPack[1], kRepack[0], kRepack[1], kUnpack[0], kUnpack[1]})
    check(cudaFuncGetAttributes(&ignored, kernel), "loading the kernels");
}

}  // namespace pdt
