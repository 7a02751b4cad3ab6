// The plain C interface of both libraries. pdtransfer/memory/native.py mirrors it.
#pragma once
#include <cstdint>

#define PDT_API extern "C" __attribute__((visibility("default")))

// Raised whenever a struct or a signature changes, so that a stale build is refused.
constexpr int PDT_ABI = 6;

// After a negative status, pdt_error() holds the calling thread's message.
enum : int { PDT_OK = 0, PDT_PENDING = 1, PDT_USAGE = -1, PDT_FAILED = -2 };

// One layer's address and strides, in bytes.
struct alignas(16) PdtLayer {
  int64_t base, part, block, token, head, element;
};

struct PdtCache {
  const PdtLayer* layers;  // in the memory of the cache's own device
  int64_t num_layers, num_blocks, block_size, heads;
  int64_t parts;       // 2 where K and V have an axis of their own, else 1
  int64_t part_bytes;  // one token of one head of one part
  int64_t run_bytes;   // what lies together: part_bytes, or one element if `dim` is strided
  int64_t alignment;   // a power of two, at most 16, that divides every address and run
  int64_t by_layer;    // 1 for a recurrent state: block_ids has one block for each layer
};

struct PdtPool {
  int64_t address, page_bytes, pages;
};

// Followed in memory by `count` chunk indexes and `count` pages, as int64.
struct PdtCopy {
  const PdtCache* cache;
  PdtPool pool;
  int64_t first_layer, layers, first_head, heads, offset;
  const int32_t* block_ids;
  int64_t num_block_ids, chunk_tokens, first_token, end_token, unpack;
  int64_t codec_room;  // 0 for a raw copy. Else the most bytes that a slice takes in its page
  int64_t count;
};

// Followed in memory by `count` pages and `count` lengths, as int64.
struct PdtScan {
  PdtPool pool;
  int64_t count;
};

PDT_API int pdt_abi();
PDT_API const char* pdt_error();

// The host library. `sums` gets `count` checksums, and after a compressed pack as many lengths.
PDT_API int pdt_host_copy(const PdtCopy* copy, uint64_t* sums);
PDT_API int pdt_host_scan(const PdtScan* scan, uint64_t* sums);
// One compressed slice of `bytes`, which lies in `room` bytes at `from`, to plain memory.
PDT_API int pdt_host_decompress(char* to, int64_t bytes, const char* from, int64_t room);
// Checks a call and does nothing else, so that the torch fallback refuses the same calls.
PDT_API int pdt_check_copy(const PdtCopy* copy);
PDT_API int pdt_check_scan(const PdtScan* scan);
// Limits the vector width, for tests. Returns the width now in use: 8, 32 or 64 bytes.
PDT_API int pdt_host_limit_width(int bytes);
// Makes huge pages of `count` ranges of 2 MiB in a shared mapping of a whole file, from range
// `first` on. Their bytes stay as they are. Returns how many are now huge.
PDT_API int64_t pdt_host_huge_pages(char* mapping, int64_t first, int64_t count);

// The CUDA library. `cuda_stream` is a cudaStream_t, and `event` a cudaEvent_t.
struct PdtStream;
struct PdtJob;
PDT_API int pdt_cuda_probe();
PDT_API int pdt_stream_open(int device, int use_stream, void* cuda_stream, PdtStream** stream);
PDT_API int pdt_stream_drain(PdtStream* stream);
PDT_API void pdt_stream_free(PdtStream* stream);
PDT_API int pdt_stream_record_event(PdtStream* stream, void* cuda_stream, void** event);
PDT_API int pdt_stream_wait_event(PdtStream* stream, void* event);
PDT_API int pdt_stream_fence(PdtStream* stream, void* cuda_stream);
PDT_API int pdt_stream_copy(PdtStream* stream, const PdtCopy* copy, int host_pool, PdtJob** job);
PDT_API int pdt_stream_scan(PdtStream* stream, const PdtScan* scan, int host_pool, PdtJob** job);
PDT_API void pdt_event_free(int device, void* event);
PDT_API int pdt_job_poll(PdtJob* job, uint64_t* sums);
PDT_API void pdt_job_wait(PdtJob* job, int fd, double timeout_s);
PDT_API void pdt_job_free(PdtJob* job);
// Waits until `fd` is readable, for the first `spin_s` without sleeping.
PDT_API void pdt_wait(int fd, double spin_s, double timeout_s);
