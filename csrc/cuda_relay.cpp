#include "cuda_relay.h"

#include <algorithm>

#include "cuda_device.h"

namespace pdt {
namespace {

constexpr int64_t kBufferBytes = 16 << 20;
constexpr int64_t kLeastSliceBytes = 2 << 20;  // the pause between smaller copies eats the gain
constexpr int64_t kLeastTurns = 3;
constexpr int64_t kAlignment = 256;

int64_t stride_of(const Plan& plan) {
  return (plan.most_room + kAlignment - 1) / kAlignment * kAlignment;
}

int64_t chunks_a_turn(const Plan& plan) {
  return std::min<int64_t>(kBufferBytes / stride_of(plan), kInlineWords / plan.row_words);
}

}  // namespace

Relay::~Relay() {
  if (buffers_) cudaFree(buffers_);
  if (event_) cudaEventDestroy(event_);
  if (second_) cudaStreamDestroy(second_);
}

int64_t Relay::commands(const PdtCopy& copy, const Plan& plan, cudaStream_t stream) {
  if (!copy.unpack || !copy.count || stride_of(plan) < kLeastSliceBytes) return 0;
  int64_t each = chunks_a_turn(plan), turns = each ? (copy.count + each - 1) / each : 0;
  return turns >= kLeastTurns && open(stream) ? copy.count + turns : 0;
}

bool Relay::open(cudaStream_t like) {
  if (!tried_) {
    tried_ = true;
    int priority;
    // An engine may have left no memory free, and then we do without.
    if (cudaStreamGetPriority(like, &priority) ||
        cudaStreamCreateWithPriority(&second_, cudaStreamNonBlocking, priority) ||
        cudaEventCreateWithFlags(&event_, cudaEventDisableTiming) ||
        cudaMalloc(&buffers_, 2 * kBufferBytes)) {
      cudaGetLastError();
      buffers_ = nullptr;
    }
  }
  return buffers_;
}

void Relay::launch(const Launch& launch, const PdtCopy& copy, const Plan& plan) {
  order(launch.stream, second_, event_);
  try {
    move(launch, copy, plan);
    order(second_, launch.stream, event_);
  } catch (const Failure&) {
    cudaStreamSynchronize(second_);
    throw;
  }
}

void Relay::move(const Launch& launch, const PdtCopy& copy, const Plan& plan) {
  int64_t stride = stride_of(plan), each = chunks_a_turn(plan);
  const char* pool = reinterpret_cast<const char*>(copy.pool.address + copy.offset);
  PdtCopy part = copy;
  part.offset = 0;
  for (int64_t first = 0, turn = 0; first < copy.count; first += each, turn ^= 1) {
    cudaStream_t stream = turn ? second_ : launch.stream;
    char* buffer = buffers_ + turn * kBufferBytes;
    part.count = std::min(each, copy.count - first);
    part.pool = {reinterpret_cast<int64_t>(buffer), stride, part.count};
    std::vector<int32_t> table(plan.row(first), plan.row(first + part.count));
    for (int32_t j = 0; j < part.count; ++j) {
      int32_t& page = table[j * plan.row_words + kPage];
      check(cudaMemcpyAsync(buffer + j * stride, pool + page * copy.pool.page_bytes,
                            plan.room(first + j), cudaMemcpyDefault, stream),
            "reading the host's pool");
      page = j;
    }
    launch_copy(Launch{stream, table, nullptr, launch.sums + first, false}, part, plan);
  }
}

}  // namespace pdt
