// Calling the CUDA runtime from any thread of someone else's process.
#pragma once
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "status.h"

namespace pdt {

inline void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // so that a later launch is not blamed for it
  fail(PDT_FAILED, "CUDA failed while %s: %s", doing, cudaGetErrorString(error));
}

// What is queued on `later` from now on waits for all that is on `earlier`.
inline void order(cudaStream_t earlier, cudaStream_t later, cudaEvent_t event) {
  check(cudaEventRecord(event, earlier), "recording an event");
  check(cudaStreamWaitEvent(later, event), "ordering streams");
}

// Makes a device current, and leaves the thread as it was. It restores the driver's context and not
// the runtime's device, which on a fresh thread would create a context on GPU 0.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    if (driver().get) driver().get(&before_);
    check(cudaSetDevice(device), "selecting the device");
    // Otherwise our calls would break a graph that the engine is capturing on another thread.
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    if (before_) driver().set(before_);
  }

 private:
  struct Driver {
    int (*get)(void**) = nullptr;
    int (*set)(void*) = nullptr;
  };

  static const Driver& driver() {
    static const Driver found = [] {
      Driver driver;
      if (void* library = dlopen("libcuda.so.1", RTLD_NOW)) {
        driver.get = reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent"));
        driver.set = reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"));
      }
      return driver;
    }();
    return found;
  }

  void* before_ = nullptr;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace pdt
