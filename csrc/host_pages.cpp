// Huge pages for shared memory, which Linux by default gives only when asked range by range.
#include <sys/mman.h>

#include <atomic>
#include <cerrno>

#include "host_workers.h"
#include "status.h"

namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int kPopulateRead = 22, kCollapse = 25;  // older headers lack their MADV_ names

// Returns 0 or an errno.
int collapse(char* page) {
  // The kernel declines a range that holds no page at all.
  if (madvise(page, 1, kPopulateRead)) return errno;
  for (int tries = 0; tries < 3; ++tries) {
    if (!madvise(page, kHugePage, kCollapse)) return 0;
    if (errno != EAGAIN) break;
  }
  return errno;
}

}  // namespace

int64_t pdt_host_huge_pages(char* mapping, int64_t first, int64_t count) {
  // The address must be aligned like the offset, so this works through a second mapping.
  size_t bytes = count * kHugePage, room = bytes + kHugePage;
  void* reserved = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return 0;
  char* view = static_cast<char*>(reserved) + -uintptr_t(reserved) % kHugePage;
  std::atomic<int64_t> made{0};
  std::atomic<bool> hopeless{false};
  if (mremap(mapping + first * kHugePage, 0, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, view) == view) {
    pdt::guarded([&] {
      pdt::parallel_for(count, bytes, [&](int64_t i) {
        if (hopeless) return;
        int error = collapse(view + i * kHugePage);
        made += !error;
        if (error == ENOMEM || error == EINVAL) hopeless = true;
      });
    });
  }
  munmap(reserved, room);
  return made;
}
