// Launches of the CUDA kernels. They take a stream, and neither allocate nor synchronise.
#pragma once
#include <cuda_runtime.h>

#include "plan.h"

namespace pdt {

// A table of up to this many words travels in the kernel's parameters, which saves a copy.
constexpr size_t kInlineWords = 900;

// A scan's row in its table: the page, then the low and high halves of the length.
constexpr int kScanRowWords = 3;

struct Launch {
  cudaStream_t stream;
  const std::vector<int32_t>& table;
  const int32_t* device_table;  // null if the table fits the parameters
  unsigned long long* sums;     // on the device: one for each chunk, zero between jobs
  bool host_pool;
  uint32_t* counters = nullptr;  // for a compressed pack: codec_counter_bytes of zeros on the device
};

void launch_copy(const Launch& launch, const PdtCopy& copy, const Plan& plan);
void launch_scan(const Launch& launch, const PdtScan& scan);

// What launch_copy does with a compressed copy. A pack puts the lengths after the sums.
void launch_codec(const Launch& launch, const PdtCopy& copy, const Plan& plan);
size_t codec_counter_bytes(const PdtCopy& copy, const Plan& plan);

// Moves the sums to `result[1..]` in pinned memory, then sets `result[0]`.
void launch_publish(cudaStream_t stream, unsigned long long* sums, int64_t count, uint64_t* result);

// The driver loads a kernel at its first use, and may wait for the whole device to do so.
void load_kernels();
void load_codec_kernels();

}  // namespace pdt
