#include "parallel.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace mx {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // FTZ and DAZ in MXCSR.
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FZ in FPCR.
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else  // XLA changes the mode on no other architecture.
constexpr uint64_t kFlushBits = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t) {}
#endif

// Shared with the pool, since a worker may start after the call has returned. Such a worker
// finds no task left, and so never touches `task`.
struct Job {
  const std::function<void(int64_t)>* task;
  int64_t count;
  std::atomic<int64_t> next{0}, done{0};
  std::atomic<bool> out_of_memory{false};

  void Work() {
    const uint64_t mode = FloatMode();
    SetFloatMode(mode & ~kFlushBits);
    for (int64_t i; (i = next.fetch_add(1)) < count; done.fetch_add(1)) {
      try {
        (*task)(i);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
    SetFloatMode(mode);
  }
};

constexpr size_t kHugePage = size_t{2} << 20;

}  // namespace

void ParallelFor(const Executor& executor, int64_t count,
                 const std::function<void(int64_t)>& task) {
  auto job = std::make_shared<Job>();
  job->task = &task;
  job->count = count;
  try {
    for (int64_t i = 1; i < std::min(executor.threads, count); ++i) {
      executor.schedule([job] { job->Work(); });
    }
  } catch (const std::bad_alloc&) {  // Workers may have started, so this must not unwind yet.
    job->out_of_memory = true;
  }
  job->Work();
  while (job->done.load() < count) std::this_thread::yield();
  if (job->out_of_memory) throw std::bad_alloc();
}

void ParallelForApart(const Executor& executor, int64_t count,
                      const std::function<void(int64_t)>& task) {
  const int64_t runs = std::min(executor.threads, count);
  std::vector<std::atomic<int64_t>> next(runs);
  for (int64_t run = 0; run < runs; ++run) next[run] = count * run / runs;
  ParallelFor(executor, runs, [&](int64_t own) {
    for (int64_t turn = 0; turn < runs; ++turn) {
      const int64_t run = (own + turn) % runs, end = count * (run + 1) / runs;
      for (int64_t i; next[run] < end && (i = next[run]++) < end;) task(i);
    }
  });
}

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (start + bytes) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

Scratch::~Scratch() { std::free(data_); }

void Scratch::Grow(size_t bytes) {
  void* grown = nullptr;
  if (posix_memalign(&grown, 64, bytes) != 0) throw std::bad_alloc();
  std::free(data_);
  data_ = grown;
  bytes_ = bytes;
  AdviseHugePages(data_, bytes_);
}

}  // namespace mx
