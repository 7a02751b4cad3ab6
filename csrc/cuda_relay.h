// Unpacks a host pool by way of the GPU's own memory. A kernel's reads over PCIe reach 93% of what
// the copy engine does, and occupy processors for all that time.
#pragma once
#include "cuda_kernels.h"

namespace pdt {

// Two streams take turns, each with a buffer: one's copy runs while the other's kernel does.
class Relay {
 public:
  ~Relay();

  // How many commands `launch` would queue, or 0 if the kernel should read the pool itself.
  int64_t commands(const PdtCopy& copy, const Plan& plan, cudaStream_t stream);
  // It begins after what is on the launch's stream, which then follows it, even after a failure.
  void launch(const Launch& launch, const PdtCopy& copy, const Plan& plan);

 private:
  bool open(cudaStream_t like);
  void move(const Launch& launch, const PdtCopy& copy, const Plan& plan);

  bool tried_ = false;
  char* buffers_ = nullptr;
  cudaStream_t second_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

}  // namespace pdt
