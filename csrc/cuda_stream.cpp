// A stream, its scratch, and the jobs that are launched on it.
#include <poll.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>

#include "checksum.h"
#include "cuda_kernels.h"
#include "cuda_relay.h"
#include "cuda_scratch.h"

using namespace pdt;

struct PdtStream {
  int device = 0;
  bool owns_stream = false;
  cudaStream_t handle = nullptr;
  cudaEvent_t fence = nullptr;
  DeviceScratch sums, table, counters;
  PinnedScratch pinned;
  Relay relay;
  std::atomic<int64_t> relay_commands{0};  // of the jobs that may not have run yet
  // The caller and each job: a garbage collector frees them in any order.
  std::atomic<int64_t> users{1};

  ~PdtStream() {
    if (fence) cudaEventDestroy(fence);
    if (owns_stream) cudaStreamDestroy(handle);
  }
};

struct PdtJob {
  PdtStream* stream;
  std::vector<int64_t> lengths;
  size_t results;  // a sum for each chunk, and after a compressed pack a length too
  // A flag that the GPU sets last, the results, and then a table too long for parameters.
  PinnedScratch::Piece scratch;
  int64_t relay_commands = 0;

  uint64_t* result() const { return reinterpret_cast<uint64_t*>(scratch.data); }
  void leave_queue() {
    stream->relay_commands -= __atomic_exchange_n(&relay_commands, 0, __ATOMIC_RELAXED);
  }
  bool done() const { return __atomic_load_n(result(), __ATOMIC_ACQUIRE); }
};

namespace {

constexpr size_t kFirstScratchBytes = 256 << 10;
constexpr int64_t kMostRelayCommands = 384;  // far from filling a stream's queue, which would block
constexpr double kSpinSeconds = 2e-3;
constexpr timespec kNoNap{0, 0}, kNap{0, 50'000};

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point began) {
  return std::chrono::duration<double>(Clock::now() - began).count();
}

// Events are used again, since making and destroying one costs more than recording it.
class SpareEvents {
 public:
  cudaEvent_t take(int device) {
    cudaEvent_t event;
    std::unique_lock<std::mutex> lock(mutex_);
    if (auto& spare = spare_[device]; !spare.empty()) {
      event = spare.back();
      spare.pop_back();
      return event;
    }
    lock.unlock();
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    return event;
  }

  void give_back(int device, cudaEvent_t event) {
    std::lock_guard<std::mutex> lock(mutex_);
    spare_[device].push_back(event);
  }

 private:
  std::mutex mutex_;
  std::map<int, std::vector<cudaEvent_t>> spare_;
};

SpareEvents& spare_events = *new SpareEvents;  // an event may be freed while the process exits

template <class Body>
int on_device(int device, Body&& body) {
  return guarded([&] {
    OnDevice current(device);
    body();
  });
}

template <class Start>
PdtJob* submit(PdtStream& stream, const std::vector<int32_t>& table, std::vector<int64_t> lengths,
               size_t count, bool host_pool, Start&& start) {
  size_t table_bytes = table.size() > kInlineWords ? table.size() * 4 : 0;
  auto job = std::make_unique<PdtJob>(
      PdtJob{&stream, std::move(lengths), count, stream.pinned.take((1 + count) * 8 + table_bytes)});
  *job->result() = count == 0;
  auto hand_over = [&] {
    ++stream.users;
    return job.release();
  };
  if (count == 0) return hand_over();

  auto sums = static_cast<unsigned long long*>(stream.sums.at_least(count * 8, stream.handle));
  void* device_table = nullptr;
  if (table_bytes) {
    device_table = stream.table.at_least(table_bytes, stream.handle);
    void* staged = memcpy(job->result() + 1 + count, table.data(), table_bytes);
    check(cudaMemcpyAsync(device_table, staged, table_bytes, cudaMemcpyHostToDevice, stream.handle),
          "sending the block table");
  }
  try {
    start(Launch{stream.handle, table, static_cast<int32_t*>(device_table), sums, host_pool});
    launch_publish(stream.handle, sums, count, job->result());
  } catch (const Failure&) {
    // The caller gets no job to wait for, so the copy must be over, and its sums gone.
    cudaMemsetAsync(sums, 0, count * 8, stream.handle);
    cudaStreamSynchronize(stream.handle);
    throw;
  }
  return hand_over();
}

uint32_t* cleared_counters(PdtStream& stream, size_t bytes) {
  void* counters = stream.counters.at_least(std::max(bytes, kFirstScratchBytes), stream.handle);
  check(cudaMemsetAsync(counters, 0, bytes, stream.handle), "clearing scratch");
  return static_cast<uint32_t*>(counters);
}

}  // namespace

int pdt_cuda_probe() {
  return guarded([] {
    int devices;
    check(cudaGetDeviceCount(&devices), "looking for a GPU");
  });
}

int pdt_stream_open(int device, int use_stream, void* cuda_stream, PdtStream** opened) {
  return on_device(device, [&] {
    auto stream = std::make_unique<PdtStream>();
    stream->device = device;
    stream->handle = static_cast<cudaStream_t>(cuda_stream);
    load_kernels();
    if (!use_stream) {
      // At the highest priority a copy does not queue behind all of a long prefill kernel.
      int lowest, highest;
      check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "creating a stream");
      check(cudaStreamCreateWithPriority(&stream->handle, cudaStreamNonBlocking, highest),
            "creating a stream");
      stream->owns_stream = true;
    }
    check(cudaEventCreateWithFlags(&stream->fence, cudaEventDisableTiming), "creating an event");
    stream->sums.at_least(kFirstScratchBytes, stream->handle);
    stream->table.at_least(kFirstScratchBytes, stream->handle);
    stream->pinned.give_back(stream->pinned.take(1));
    *opened = stream.release();
  });
}

int pdt_stream_drain(PdtStream* stream) {
  return on_device(stream->device,
                   [&] { check(cudaStreamSynchronize(stream->handle), "finishing its copies"); });
}

void pdt_stream_free(PdtStream* stream) {
  if (!stream || --stream->users) return;
  on_device(stream->device, [&] {
    cudaStreamSynchronize(stream->handle);
    delete stream;
  });
}

int pdt_stream_record_event(PdtStream* stream, void* cuda_stream, void** recorded) {
  return on_device(stream->device, [&] {
    cudaEvent_t event = spare_events.take(stream->device);
    cudaError_t error = cudaEventRecord(event, static_cast<cudaStream_t>(cuda_stream));
    if (error != cudaSuccess) cudaEventDestroy(event);
    check(error, "recording an event");
    *recorded = event;
  });
}

void pdt_event_free(int device, void* event) {
  guarded([&] { spare_events.give_back(device, static_cast<cudaEvent_t>(event)); });
}

int pdt_stream_wait_event(PdtStream* stream, void* event) {
  return on_device(stream->device, [&] {
    check(cudaStreamWaitEvent(stream->handle, static_cast<cudaEvent_t>(event)), "ordering streams");
  });
}

int pdt_stream_fence(PdtStream* stream, void* cuda_stream) {
  return on_device(stream->device, [&] {
    order(stream->handle, static_cast<cudaStream_t>(cuda_stream), stream->fence);
  });
}

int pdt_stream_copy(PdtStream* stream, const PdtCopy* copy, int host_pool, PdtJob** job) {
  return on_device(stream->device, [&] {
    Plan plan = make_plan(*copy);
    std::vector<int64_t> lengths(copy->count);
    for (int64_t j = 0; j < copy->count; ++j) lengths[j] = plan.slice_bytes(j);
    int64_t commands = host_pool ? stream->relay.commands(*copy, plan, stream->handle) : 0;
    if (stream->relay_commands + commands > kMostRelayCommands) commands = 0;
    bool compresses = copy->codec_room && !copy->unpack;
    auto start = [&](Launch launch) {
      if (compresses) launch.counters = cleared_counters(*stream, codec_counter_bytes(*copy, plan));
      commands ? stream->relay.launch(launch, *copy, plan) : launch_copy(launch, *copy, plan);
    };
    size_t results = copy->count * (compresses ? 2 : 1);
    *job = submit(*stream, plan.table, std::move(lengths), results, host_pool, start);
    stream->relay_commands += (*job)->relay_commands = commands;
  });
}

int pdt_stream_scan(PdtStream* stream, const PdtScan* scan, int host_pool, PdtJob** job) {
  return on_device(stream->device, [&] {
    check_scan(*scan);
    const int64_t *pages = pages_of(*scan), *lengths = lengths_of(*scan);
    std::vector<int32_t> table;
    for (int64_t j = 0; j < scan->count; ++j)
      table.insert(table.end(),
                   {int32_t(pages[j]), int32_t(lengths[j]), int32_t(lengths[j] >> 32)});
    *job = submit(*stream, table, {lengths, lengths + scan->count}, scan->count, host_pool,
                  [&](const Launch& launch) { launch_scan(launch, *scan); });
  });
}

int pdt_job_poll(PdtJob* job, uint64_t* sums) {
  if (!job->done()) {
    int status = on_device(job->stream->device, [&] {
      cudaError_t error = cudaStreamQuery(job->stream->handle);
      if (error != cudaErrorNotReady) check(error, "copying KV");
    });
    if (!job->done()) return status ? status : PDT_PENDING;
  }
  job->leave_queue();
  for (size_t j = 0; sums && j < job->results; ++j)
    sums[j] = job->result()[1 + j] + (j < job->lengths.size() ? length_term(job->lengths[j]) : 0);
  return PDT_OK;
}

void pdt_job_wait(PdtJob* job, int fd, double timeout_s) {
  Clock::time_point began = Clock::now();
  pollfd watched{fd, POLLIN, 0};  // a negative fd is ignored
  // The spin reads only the flag: the driver's locks are shared with the engine's launches.
  while (!job->done()) {
    double waited = seconds_since(began);
    if (!(waited < timeout_s)) return;
    bool napping = waited >= kSpinSeconds;
    if (napping && pdt_job_poll(job, nullptr) != PDT_PENDING) return;
    if ((napping || fd >= 0) && ppoll(&watched, 1, napping ? &kNap : &kNoNap, nullptr) > 0) return;
  }
}

void pdt_wait(int fd, double spin_s, double timeout_s) {
  Clock::time_point began = Clock::now();
  pollfd watched{fd, POLLIN, 0};
  double waited;
  while ((waited = seconds_since(began)) < std::min(spin_s, timeout_s))
    if (ppoll(&watched, 1, &kNoNap, nullptr)) return;
  auto left_ns = int64_t(std::max(0.0, timeout_s - waited) * 1e9);
  timespec left{left_ns / 1'000'000'000, left_ns % 1'000'000'000};
  ppoll(&watched, 1, &left, nullptr);
}

void pdt_job_free(PdtJob* job) {
  // The GPU may yet write to the scratch of an unfinished job, so that goes only with the stream.
  if (job->done()) guarded([&] { job->stream->pinned.give_back(job->scratch); });
  job->leave_queue();
  pdt_stream_free(job->stream);
  delete job;
}
