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

struct PdtLane {
  int device = 0;
  bool owns_stream = false;
  cudaStream_t stream = nullptr;
  cudaEvent_t fence = nullptr;
  DeviceScratch sums, table;
  PinnedScratch pinned;
  Relay relay;
  std::atomic<int64_t> relay_commands{0};  // of the jobs that may not have run yet
  // The caller and each job: a garbage collector frees them in any order.
  std::atomic<int64_t> users{1};

  ~PdtLane() {
    if (fence) cudaEventDestroy(fence);
    if (owns_stream) cudaStreamDestroy(stream);
  }
};

struct PdtJob {
  PdtLane* lane;
  std::vector<int64_t> lengths;
  // A flag that the GPU sets last, a sum for each chunk, and then a table too long for parameters.
  PinnedScratch::Piece scratch;
  int64_t relay_commands = 0;

  uint64_t* result() const { return reinterpret_cast<uint64_t*>(scratch.data); }
  void leave_queue() {
    lane->relay_commands -= __atomic_exchange_n(&relay_commands, 0, __ATOMIC_RELAXED);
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

// Marks are used again, since making and destroying an event costs more than recording it.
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

SpareEvents& spare_events = *new SpareEvents;  // a mark may be freed while the process exits

template <class Body>
int on_device(int device, Body&& body) {
  return guarded([&] {
    OnDevice current(device);
    body();
  });
}

template <class Start>
PdtJob* submit(PdtLane& lane, const std::vector<int32_t>& table, std::vector<int64_t> lengths,
               bool host_pool, Start&& start) {
  size_t count = lengths.size(), table_bytes = table.size() > kInlineWords ? table.size() * 4 : 0;
  auto job = std::make_unique<PdtJob>(
      PdtJob{&lane, std::move(lengths), lane.pinned.take((1 + count) * 8 + table_bytes)});
  *job->result() = count == 0;
  auto hand_over = [&] {
    ++lane.users;
    return job.release();
  };
  if (count == 0) return hand_over();

  auto sums = static_cast<unsigned long long*>(lane.sums.at_least(count * 8, lane.stream));
  void* device_table = nullptr;
  if (table_bytes) {
    device_table = lane.table.at_least(table_bytes, lane.stream);
    void* staged = memcpy(job->result() + 1 + count, table.data(), table_bytes);
    check(cudaMemcpyAsync(device_table, staged, table_bytes, cudaMemcpyHostToDevice, lane.stream),
          "sending the block table");
  }
  try {
    start(Launch{lane.stream, table, static_cast<int32_t*>(device_table), sums, host_pool});
    launch_publish(lane.stream, sums, count, job->result());
  } catch (const Failure&) {
    // The caller gets no job to wait for, so the copy must be over, and its sums gone.
    cudaMemsetAsync(sums, 0, count * 8, lane.stream);
    cudaStreamSynchronize(lane.stream);
    throw;
  }
  return hand_over();
}

}  // namespace

int pdt_cuda_probe() {
  return guarded([] {
    int devices;
    check(cudaGetDeviceCount(&devices), "looking for a GPU");
  });
}

int pdt_lane_open(int device, int use_stream, void* stream, PdtLane** opened) {
  return on_device(device, [&] {
    auto lane = std::make_unique<PdtLane>();
    lane->device = device;
    lane->stream = static_cast<cudaStream_t>(stream);
    load_kernels();
    if (!use_stream) {
      // At the highest priority a copy does not queue behind all of a long prefill kernel.
      int lowest, highest;
      check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "creating a stream");
      check(cudaStreamCreateWithPriority(&lane->stream, cudaStreamNonBlocking, highest),
            "creating a stream");
      lane->owns_stream = true;
    }
    check(cudaEventCreateWithFlags(&lane->fence, cudaEventDisableTiming), "creating an event");
    lane->sums.at_least(kFirstScratchBytes, lane->stream);
    lane->table.at_least(kFirstScratchBytes, lane->stream);
    lane->pinned.give_back(lane->pinned.take(1));
    *opened = lane.release();
  });
}

int pdt_lane_drain(PdtLane* lane) {
  return on_device(lane->device,
                   [&] { check(cudaStreamSynchronize(lane->stream), "finishing its copies"); });
}

void pdt_lane_free(PdtLane* lane) {
  if (!lane || --lane->users) return;
  on_device(lane->device, [&] {
    cudaStreamSynchronize(lane->stream);
    delete lane;
  });
}

int pdt_lane_mark(PdtLane* lane, void* stream, void** mark) {
  return on_device(lane->device, [&] {
    cudaEvent_t event = spare_events.take(lane->device);
    cudaError_t error = cudaEventRecord(event, static_cast<cudaStream_t>(stream));
    if (error != cudaSuccess) cudaEventDestroy(event);
    check(error, "recording an event");
    *mark = event;
  });
}

void pdt_mark_free(int device, void* mark) {
  guarded([&] { spare_events.give_back(device, static_cast<cudaEvent_t>(mark)); });
}

int pdt_lane_after(PdtLane* lane, void* mark) {
  return on_device(lane->device, [&] {
    check(cudaStreamWaitEvent(lane->stream, static_cast<cudaEvent_t>(mark)), "ordering streams");
  });
}

int pdt_lane_fence(PdtLane* lane, void* stream) {
  return on_device(lane->device,
                   [&] { order(lane->stream, static_cast<cudaStream_t>(stream), lane->fence); });
}

int pdt_lane_copy(PdtLane* lane, const PdtCopy* copy, int host_pool, PdtJob** job) {
  return on_device(lane->device, [&] {
    Plan plan = make_plan(*copy);
    std::vector<int64_t> lengths(copy->count);
    for (int64_t j = 0; j < copy->count; ++j) lengths[j] = plan.slice_bytes(j);
    int64_t commands = host_pool ? lane->relay.commands(*copy, plan, lane->stream) : 0;
    if (lane->relay_commands + commands > kMostRelayCommands) commands = 0;
    *job = submit(*lane, plan.table, std::move(lengths), host_pool, [&](const Launch& launch) {
      commands ? lane->relay.launch(launch, *copy, plan) : launch_copy(launch, *copy, plan);
    });
    lane->relay_commands += (*job)->relay_commands = commands;
  });
}

int pdt_lane_scan(PdtLane* lane, const PdtScan* scan, int host_pool, PdtJob** job) {
  return on_device(lane->device, [&] {
    check_scan(*scan);
    const int64_t *pages = pages_of(*scan), *lengths = lengths_of(*scan);
    std::vector<int32_t> table;
    for (int64_t j = 0; j < scan->count; ++j)
      table.insert(table.end(),
                   {int32_t(pages[j]), int32_t(lengths[j]), int32_t(lengths[j] >> 32)});
    *job = submit(*lane, table, {lengths, lengths + scan->count}, host_pool,
                  [&](const Launch& launch) { launch_scan(launch, *scan); });
  });
}

int pdt_job_poll(PdtJob* job, uint64_t* sums) {
  if (!job->done()) {
    int status = on_device(job->lane->device, [&] {
      cudaError_t error = cudaStreamQuery(job->lane->stream);
      if (error != cudaErrorNotReady) check(error, "copying KV");
    });
    if (!job->done()) return status ? status : PDT_PENDING;
  }
  job->leave_queue();
  for (size_t j = 0; sums && j < job->lengths.size(); ++j)
    sums[j] = job->result()[1 + j] + length_term(job->lengths[j]);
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
  // The GPU may yet write to the scratch of an unfinished job, so that goes only with the lane.
  if (job->done()) guarded([&] { job->lane->pinned.give_back(job->scratch); });
  job->leave_queue();
  pdt_lane_free(job->lane);
  delete job;
}
