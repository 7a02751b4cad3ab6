// What the CUDA kernels of the plain copy share with those of the codec.
#pragma once
#include <algorithm>

#include "checksum.h"
#include "cuda_device.h"
#include "cuda_kernels.h"

namespace pdt {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;
// PCIe is full with this many thread blocks, and more would only idle on the engine's processors.
// Reads need more of them than writes, because each one waits for its answer.
constexpr int64_t kHostWriteGrid = 16, kHostReadGrid = 32;

// Division by multiplication, exact below 2^31.
struct Divisor {
  uint32_t value, multiplier, shift;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(uint32_t(divisor)), shift(31) {
    while ((1ll << (shift - 31)) < divisor) ++shift;
    multiplier = uint32_t(((1ull << shift) + divisor - 1) / divisor);
  }
  __device__ uint32_t divide(uint32_t n) const { return uint64_t(n) * multiplier >> shift; }
};

struct Args {
  const PdtLayer* layers;  // from the region's first
  char* pool;              // at the region's offset
  unsigned long long* sums;
  int64_t page_bytes, token_bytes;
  uint32_t items, num_layers, first_head, row_words, by_layer;
  uint32_t cell_bytes, part_bytes, run_bytes, unit_bytes;
  Divisor items_per_chunk, heads, tiles_per_head, cell_vectors, block_size;
  const int32_t* device_table;
  int32_t inline_table[kInlineWords];

  __device__ int32_t table(uint32_t at) const {
    return device_table ? __ldg(device_table + at) : inline_table[at];
  }
};
static_assert(sizeof(Args) <= 4096, "the limit on a kernel's parameters");

// Without streaming hints, which on an H100 make every layout slower.
template <class Vector>
__device__ Vector load(const char* from) {
  return *reinterpret_cast<const Vector*>(from);
}
template <class Vector>
__device__ void store(char* to, Vector value) {
  *reinterpret_cast<Vector*>(to) = value;
}

// One atomic for the thread block: one for each warp would queue up at the chunk's address.
inline __device__ void add_up(uint64_t sum, unsigned long long* total) {
  __shared__ uint64_t partial[kWarps];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) sum += partial[warp];
    atomicAdd(total, sum);
  }
  __syncthreads();
}

// Where a byte of the slice lies in the cache, or null if its block is skipped.
inline __device__ char* locate(const Args& args, uint32_t row, uint64_t offset) {
  uint32_t head_bytes = args.table(row + kTokens) * args.cell_bytes;
  uint32_t plane = offset / head_bytes, within = offset - uint64_t(plane) * head_bytes;
  uint32_t token = args.table(row + kLead) + within / args.cell_bytes;
  uint32_t part = within % args.cell_bytes >= args.part_bytes, byte = within % args.part_bytes;
  uint32_t block = args.block_size.divide(token), layer = args.heads.divide(plane);
  int32_t id = args.table(row + kIds + block + layer * args.by_layer);
  if (id == kSkipped) return nullptr;
  const PdtLayer& strides = args.layers[layer];
  return reinterpret_cast<char*>(
      strides.base + id * strides.block + (token - block * args.block_size.value) * strides.token +
      (args.first_head + plane - layer * args.heads.value) * strides.head + part * strides.part +
      byte / args.run_bytes * strides.element + byte % args.run_bytes);
}

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Arguments>
void start(void (*kernel)(Arguments), const Launch& launch, Arguments& args, int64_t chunks,
           int64_t items_each, bool reads_pool) {
  if (items_each == 0) return;
  if (items_each > INT32_MAX / kWarps / chunks)
    fail(PDT_USAGE, "%ld chunks are too many for one launch; pass fewer at a time", chunks);
  args.items = uint32_t(chunks * items_each);
  args.items_per_chunk = Divisor(items_each);
  args.sums = launch.sums;
  args.device_table = launch.device_table;
  if (!launch.device_table) std::copy(launch.table.begin(), launch.table.end(), args.inline_table);
  int64_t host_grid = reads_pool ? kHostReadGrid : kHostWriteGrid;
  unsigned grid = launch.host_pool ? std::min<int64_t>(args.items, host_grid) : args.items;
  void* parameters[] = {&args};
  check(cudaLaunchKernel(kernel, grid, kThreads, parameters, 0, launch.stream), "launching a copy");
}

// Describes a copy in `args`. Returns how many bytes can move at once, which is 0 for strided runs.
inline int64_t describe(const PdtCopy& copy, const Plan& plan, Args& args) {
  const PdtCache& cache = *copy.cache;
  int64_t places = cache.alignment | copy.pool.address | copy.pool.page_bytes | copy.offset;
  int64_t alignment = places & -places;
  args.layers = cache.layers + copy.first_layer;
  args.pool = reinterpret_cast<char*>(copy.pool.address + copy.offset);
  args.page_bytes = copy.pool.page_bytes;
  args.token_bytes = plan.token_bytes;
  args.num_layers = uint32_t(copy.layers);
  args.first_head = uint32_t(copy.first_head);
  args.row_words = uint32_t(plan.row_words);
  args.by_layer = uint32_t(cache.by_layer);
  args.cell_bytes = uint32_t(plan.cell_bytes);
  args.part_bytes = uint32_t(cache.part_bytes);
  args.run_bytes = uint32_t(cache.run_bytes);
  args.unit_bytes = uint32_t(std::min<int64_t>(alignment, 8));
  args.heads = Divisor(copy.heads);
  args.block_size = Divisor(cache.block_size);
  return cache.run_bytes == cache.part_bytes ? alignment : 0;
}

}  // namespace pdt
