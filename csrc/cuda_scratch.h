// A stream's scratch memory. It only grows, because freeing waits for the whole device.
#pragma once
#include <algorithm>
#include <mutex>
#include <vector>

#include "cuda_device.h"

namespace pdt {

// Device memory that all the jobs of a stream share, as they run one after another.
class DeviceScratch {
 public:
  ~DeviceScratch() {
    for (void* buffer : buffers_) cudaFree(buffer);
  }

  // It is zero when new.
  void* at_least(size_t bytes, cudaStream_t stream) {
    if (bytes > bytes_) {
      void* buffer;
      check(cudaMalloc(&buffer, 2 * bytes), "allocating scratch");
      buffers_.push_back(buffer);
      bytes_ = 0;
      check(cudaMemsetAsync(buffer, 0, 2 * bytes, stream), "clearing scratch");
      bytes_ = 2 * bytes;
    }
    return buffers_.back();
  }

 private:
  std::vector<void*> buffers_;
  size_t bytes_ = 0;
};

// Pinned memory, a piece for each job, in sizes that are powers of two.
class PinnedScratch {
 public:
  struct Piece {
    char* data;
    int order;
  };

  ~PinnedScratch() {
    for (void* slab : slabs_) cudaFreeHost(slab);
  }

  Piece take(size_t bytes) {
    int order = kSmallestOrder;
    while (size_t(1) << order < bytes) ++order;
    size_t size = size_t(1) << order;
    std::lock_guard<std::mutex> lock(mutex_);
    if (!free_[order].empty()) {
      char* data = free_[order].back();
      free_[order].pop_back();
      return {data, order};
    }
    if (size > left_) {
      void* slab;
      size_t slab_bytes = std::max(size, kSlabBytes);
      check(cudaHostAlloc(&slab, slab_bytes, cudaHostAllocMapped), "allocating pinned scratch");
      slabs_.push_back(slab);
      next_ = static_cast<char*>(slab);
      left_ = slab_bytes;
    }
    next_ += size;
    left_ -= size;
    return {next_ - size, order};
  }

  void give_back(Piece piece) {
    std::lock_guard<std::mutex> lock(mutex_);
    free_[piece.order].push_back(piece.data);
  }

 private:
  static constexpr int kSmallestOrder = 7;
  static constexpr size_t kSlabBytes = 1 << 20;

  std::mutex mutex_;
  std::vector<void*> slabs_;
  std::vector<char*> free_[64];
  char* next_ = nullptr;
  size_t left_ = 0;
};

}  // namespace pdt
