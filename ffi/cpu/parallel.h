// Running a kernel's tasks on a borrowed thread pool, and the memory that they work in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace mx {

struct Executor {
  int64_t threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Runs task(0) to task(count - 1) with IEEE subnormals, which XLA's threads otherwise flush.
// The caller takes tasks too and never waits for one that has not started, so a busy pool cannot
// deadlock it. A single task skips the pool. Throws std::bad_alloc if a task did.
void ParallelFor(const Executor& executor, int64_t count, const std::function<void(int64_t)>& task);

// The same, with each thread on a run of tasks of its own until it can help the others. It is for
// tasks that fill a fresh buffer in order: threads that touch one huge page together each clear it.
void ParallelForApart(const Executor& executor, int64_t count,
                      const std::function<void(int64_t)>& task);

// A large fresh buffer costs more in page faults than in arithmetic; huge pages cut that.
void AdviseHugePages(void* data, size_t bytes);

// Aligned memory that only grows. It is not initialised, and growing discards its contents.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* Get(int64_t count) {
    if (count * sizeof(T) > bytes_) Grow(count * sizeof(T));
    return static_cast<T*>(data_);
  }

 private:
  void Grow(size_t bytes);

  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace mx
