// Persistent threads that share a large host copy with the caller.
#pragma once
#include <cstdint>
#include <functional>

namespace pdt {

// Calls work(i) for each i below `items`, which together move `bytes`. `work` must not throw.
void parallel_for(int64_t items, int64_t bytes, const std::function<void(int64_t)>& work);

}  // namespace pdt
