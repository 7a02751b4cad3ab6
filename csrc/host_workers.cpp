#include "host_workers.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace pdt {
namespace {

constexpr int64_t kBytesPerThread = 1 << 20;  // less is copied sooner than a thread wakes
constexpr int64_t kMaxThreads = 8;            // more would only take cores from the engine

struct Task {
  const std::function<void(int64_t)>& work;
  int64_t items;
  std::atomic<int64_t> next{0};

  void run() {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < items;) work(i);
  }
};

class Workers {
 public:
  // The caller works too, and waits only for helpers that did start. It works alone while another
  // caller has the threads.
  void run(Task& task, int helpers) {
    std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (!turn) return task.run();
    std::unique_lock<std::mutex> lock(mutex_);
    grow(helpers);
    task_ = &task;
    seats_ = helpers;
    lock.unlock();
    for (int i = 0; i < helpers; ++i) wake_.notify_one();
    task.run();
    lock.lock();
    seats_ = 0;
    idle_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void grow(int wanted) {
    try {
      for (; threads_ < wanted; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the limit on threads the copy is slower, and still right.
    }
  }

  void serve() {
    pthread_setname_np(pthread_self(), "pd-copy");
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      wake_.wait(lock, [&] { return seats_ > 0; });
      --seats_;
      ++busy_;
      Task* task = task_;
      lock.unlock();
      task->run();
      lock.lock();
      if (--busy_ == 0) idle_.notify_one();
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable wake_, idle_;
  Task* task_ = nullptr;
  int threads_ = 0, seats_ = 0, busy_ = 0;
};

// Never destroyed: the threads outlive exit handlers. A forked child has none of them, and may
// have inherited held locks, so it starts afresh.
Workers* workers = [] {
  pthread_atfork(nullptr, nullptr, [] { workers = new Workers; });
  return new Workers;
}();

int64_t usable_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
  return std::thread::hardware_concurrency();
}

}  // namespace

void parallel_for(int64_t items, int64_t bytes, const std::function<void(int64_t)>& work) {
  Task task{work, items};
  int64_t threads = std::min({items, bytes / kBytesPerThread, kMaxThreads});
  if (threads > 1) threads = std::min(threads, usable_cpus());
  threads > 1 ? workers->run(task, int(threads - 1)) : task.run();
}

}  // namespace pdt
