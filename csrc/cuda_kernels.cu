// Pack, unpack and checksum on a GPU.
#include "cuda_common.h"

namespace pdt {
namespace {

constexpr int kUnroll = 4;  // loads in flight in each thread
constexpr int kTile = 32 * kUnroll;

__device__ uint64_t terms(ulonglong2 words, uint64_t key) {
  return term(words.x, key) + term(words.y, key + kStep);
}
__device__ uint64_t terms(unsigned long long word, uint64_t key) { return term(word, key); }

// A warp moves one tile: consecutive vectors of one head of one layer. Neighbouring warps take
// neighbouring heads, so that token-major blocks are also read and written in long runs.
template <class Vector, bool unpack>
__device__ uint64_t move_tile(const Args& args, uint32_t row, uint32_t tile) {
  uint32_t rest = args.heads.divide(tile), head = tile - rest * args.heads.value;
  uint32_t layer = args.tiles_per_head.divide(rest);
  if (layer >= args.num_layers) return 0;
  uint32_t first = (rest - layer * args.tiles_per_head.value) * kTile + threadIdx.x % 32;
  uint32_t vectors = args.table(row + kTokens) * args.cell_vectors.value;
  uint32_t lead = args.table(row + kLead), ids = row + kIds + layer * args.by_layer;
  uint64_t offset =
      (uint64_t(layer * args.heads.value + head) * vectors + first) * sizeof(Vector);
  char* packed = args.pool + args.table(row + kPage) * args.page_bytes + offset;

  Vector values[kUnroll] = {};
  if constexpr (unpack) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      if (first + 32 * i < vectors) values[i] = load<Vector>(packed + 32 * i * sizeof(Vector));
  }

  const PdtLayer strides = args.layers[layer];
  char* base = reinterpret_cast<char*>(strides.base + (args.first_head + head) * strides.head);
  char* paged[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    uint32_t vector = min(first + 32 * i, vectors - 1);
    uint32_t token = args.cell_vectors.divide(vector);
    uint32_t byte = (vector - token * args.cell_vectors.value) * sizeof(Vector);
    uint32_t block = args.block_size.divide(lead + token);
    uint32_t slot = lead + token - block * args.block_size.value;
    int32_t id = args.table(ids + block);
    char* place = base + uint32_t(id) * strides.block + slot * strides.token + byte +
                  (byte < args.part_bytes ? 0 : strides.part - args.part_bytes);
    paged[i] = id == kSkipped || first + 32 * i >= vectors ? nullptr : place;
  }
  if constexpr (!unpack) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      if (paged[i]) values[i] = load<Vector>(paged[i]);
  }

  uint64_t key = key_at(offset / 8), sum = 0;
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    if (first + 32 * i >= vectors) break;
    if (!unpack) store(packed + 32 * i * sizeof(Vector), values[i]);
    if (unpack && paged[i]) store(paged[i], values[i]);
    sum += terms(values[i], key + 32 * i * sizeof(Vector) / 8 * kStep);
  }
  return sum;
}

template <class Vector, bool unpack>
__global__ void __launch_bounds__(kThreads) copy_vectors(const __grid_constant__ Args args) {
  for (uint32_t item = blockIdx.x; item < args.items; item += gridDim.x) {
    uint32_t j = args.items_per_chunk.divide(item);
    uint32_t tile = (item - j * args.items_per_chunk.value) * kWarps + threadIdx.x / 32;
    add_up(move_tile<Vector, unpack>(args, j * args.row_words, tile), args.sums + j);
  }
}

__device__ uint64_t load_unit(const char* from, uint32_t bytes) {
  return bytes == 8   ? *reinterpret_cast<const uint64_t*>(from)
         : bytes == 4 ? *reinterpret_cast<const uint32_t*>(from)
         : bytes == 2 ? *reinterpret_cast<const uint16_t*>(from)
                      : *reinterpret_cast<const uint8_t*>(from);
}

__device__ void store_unit(char* to, uint64_t value, uint32_t bytes) {
  if (bytes == 8) *reinterpret_cast<uint64_t*>(to) = value;
  if (bytes == 4) *reinterpret_cast<uint32_t*>(to) = uint32_t(value);
  if (bytes == 2) *reinterpret_cast<uint16_t*>(to) = uint16_t(value);
  if (bytes == 1) *reinterpret_cast<uint8_t*>(to) = uint8_t(value);
}

// Any strides and alignment: a thread puts each word of the slice together from smaller units.
template <bool unpack>
__global__ void __launch_bounds__(kThreads) copy_units(const __grid_constant__ Args args) {
  for (uint32_t item = blockIdx.x; item < args.items; item += gridDim.x) {
    uint32_t j = args.items_per_chunk.divide(item), row = j * args.row_words;
    uint64_t bytes = args.table(row + kTokens) * args.token_bytes, sum = 0;
    uint64_t index = uint64_t(item - j * args.items_per_chunk.value) * kWarps * kTile + threadIdx.x;
    char* slice = args.pool + args.table(row + kPage) * args.page_bytes;
#pragma unroll 1
    for (int i = 0; i < kUnroll && index * 8 < bytes; ++i, index += kThreads) {
      uint64_t word = 0;
#pragma unroll 1
      for (uint64_t at = index * 8; at < min(bytes, index * 8 + 8); at += args.unit_bytes) {
        char* paged = locate(args, row, at);
        char *from = unpack ? slice + at : paged, *to = unpack ? paged : slice + at;
        uint64_t unit = from ? load_unit(from, args.unit_bytes) : 0;
        if (to) store_unit(to, unit, args.unit_bytes);
        word |= unit << at % 8 * 8;
      }
      sum += term(word, key_at(index));
    }
    add_up(sum, args.sums + j);
  }
}

constexpr int kScanWords = 8;  // for each thread

__global__ void __launch_bounds__(kThreads) scan_pages(const __grid_constant__ Args args) {
  for (uint32_t item = blockIdx.x; item < args.items; item += gridDim.x) {
    uint32_t j = args.items_per_chunk.divide(item), row = j * kScanRowWords;
    const char* page = args.pool + args.table(row) * args.page_bytes;
    uint64_t bytes = uint32_t(args.table(row + 1)) | uint64_t(args.table(row + 2)) << 32;
    uint64_t first = uint64_t(item - j * args.items_per_chunk.value) * kThreads * kScanWords;
    uint64_t index = first + threadIdx.x, sum = 0;
    if (uintptr_t(page) % 8 == 0 && (first + kThreads * kScanWords) * 8 <= bytes) {
#pragma unroll
      for (int i = 0; i < kScanWords; ++i, index += kThreads)
        sum += term(load<unsigned long long>(page + index * 8), key_at(index));
    } else {
#pragma unroll 1
      for (int i = 0; i < kScanWords && index * 8 < bytes; ++i, index += kThreads) {
        uint64_t word = 0;
        for (uint64_t at = index * 8; at < min(bytes, index * 8 + 8); ++at)
          word |= load_unit(page + at, 1) << at % 8 * 8;
        sum += term(word, key_at(index));
      }
    }
    add_up(sum, args.sums + j);
  }
}

// A kernel of its own, because its start proves that every store of the copy has landed.
__global__ void publish(unsigned long long* sums, int64_t count, volatile uint64_t* result) {
  for (int64_t j = threadIdx.x; j < count; j += blockDim.x) {
    result[1 + j] = sums[j];
    sums[j] = 0;
  }
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) result[0] = 1;
}

using Kernel = void (*)(Args);
const Kernel kCopy16[] = {copy_vectors<ulonglong2, false>, copy_vectors<ulonglong2, true>};
const Kernel kCopy8[] = {copy_vectors<unsigned long long, false>,
                         copy_vectors<unsigned long long, true>};
const Kernel kCopyAny[] = {copy_units<false>, copy_units<true>};

}  // namespace

void launch_copy(const Launch& launch, const PdtCopy& copy, const Plan& plan) {
  if (copy.codec_room) return launch_codec(launch, copy, plan);
  Args args{};
  int64_t alignment = describe(copy, plan, args);
  if (alignment < 8) {
    int64_t items = divide_up(plan.max_tokens * plan.token_bytes, 8 * kWarps * kTile);
    return start(kCopyAny[copy.unpack], launch, args, copy.count, items, copy.unpack);
  }
  int64_t tiles = divide_up(plan.max_tokens * plan.cell_bytes, alignment * kTile);
  args.cell_vectors = Divisor(plan.cell_bytes / alignment);
  args.tiles_per_head = Divisor(tiles);
  start((alignment == 16 ? kCopy16 : kCopy8)[copy.unpack], launch, args, copy.count,
        divide_up(copy.layers * copy.heads * tiles, kWarps), copy.unpack);
}

void launch_scan(const Launch& launch, const PdtScan& scan) {
  Args args{};
  args.pool = reinterpret_cast<char*>(scan.pool.address);
  args.page_bytes = scan.pool.page_bytes;
  int64_t longest = *std::max_element(lengths_of(scan), lengths_of(scan) + scan.count);
  start(scan_pages, launch, args, scan.count, divide_up(longest, 8 * kThreads * kScanWords), true);
}

void launch_publish(cudaStream_t stream, unsigned long long* sums, int64_t count,
                    uint64_t* result) {
  void* parameters[] = {&sums, &count, &result};
  check(cudaLaunchKernel(publish, 1, 64, parameters, 0, stream), "launching a copy");
}

void load_kernels() {
  cudaFuncAttributes ignored;
  for (Kernel kernel : {kCopy16[0], kCopy16[1], kCopy8[0], kCopy8[1], kCopyAny[0], kCopyAny[1],
                        Kernel(scan_pages)})
    check(cudaFuncGetAttributes(&ignored, kernel), "loading the kernels");
  check(cudaFuncGetAttributes(&ignored, publish), "loading the kernels");
  load_codec_kernels();
}

}  // namespace pdt
