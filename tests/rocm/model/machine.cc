// Threads as fibers, waves, barriers, and memory that checks every access.
//
// A kernel's pointers are not addresses: the top 16 bits name a buffer and the rest is an offset.
// So an access out of bounds is caught even where it would land in another buffer.

#include <xmmintrin.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "model.h"

// Saves the callee-saved registers and the stack pointer in *from, and resumes `to`. This is
// swapcontext without its system calls.
extern "C" void model_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden model_switch
  .globl model_switch
model_switch:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
  .popsection
)");

namespace model {
namespace {

constexpr int kTagShift = 48;
constexpr uint64_t kOffsetMask = (uint64_t{1} << kTagShift) - 1;
constexpr uint64_t kFirstLdsTag = 128;
constexpr size_t kStackBytes = 256 << 10;
constexpr int kMaxThreads = 1024;

enum class State { kReady, kAtIntrinsic, kAtBarrier, kDone };

struct Copy {
  uint64_t to;
  std::vector<uint8_t> bytes;
  int mark;
};

struct Thread {
  void* stack_pointer;
  State state;
  int intrinsic;
  Call call;
  std::vector<Copy> copies;  // In flight.
  int marks;
  std::vector<Access> accesses;  // Of LDS, since the wave last met.
};

// The last accesses to a byte of LDS. An epoch is the time between two barriers.
struct History {
  int write_epoch = -1, writer = -1;
  int read_epoch = -1, reader = -1;  // -1 for several readers.
  bool is_awaited = false;
};

struct Lds {
  std::vector<uint8_t> bytes;
  std::vector<History> history;
};

std::mutex mutex;  // The model runs one kernel at a time.
std::deque<Intrinsic> intrinsics;
const Kernel* kernel;
const std::vector<Memory>* buffers;
std::vector<Thread> threads;
std::vector<Lds> lds;
void* scheduler;
int current = -1, first_of_wave, epoch;
std::string counted_target;  // Whose bank conflicts are being counted, if any.
int conflicts;
uint32_t workgroup;
std::string fault;

struct Stopped {};

void Wait(State state) {
  threads[current].state = state;
  model_switch(&threads[current].stack_pointer, scheduler);
}

void Start() {
  kernel->entry();
  if (!threads[current].copies.empty()) Fault("a copy to LDS outlives its thread");
  Wait(State::kDone);
}

void CountConflicts(int first) {
  for (size_t i = 0;; ++i) {
    std::vector<Access> lanes;
    for (int lane = first; lane < first + kernel->wave; ++lane) {
      if (i < threads[lane].accesses.size()) lanes.push_back(threads[lane].accesses[i]);
    }
    if (lanes.empty()) break;
    conflicts += ExtraCycles(counted_target, lanes);
  }
  for (int lane = first; lane < first + kernel->wave; ++lane) threads[lane].accesses.clear();
}

// Runs the lanes of a wave until each is done or at a barrier.
void RunWave(int first) {
  first_of_wave = first;
  for (;;) {
    std::vector<Call> calls(kernel->wave, Call{nullptr});
    int intrinsic = -1;
    for (int lane = 0; lane < kernel->wave; ++lane) {
      Thread& thread = threads[first + lane];
      if (thread.state == State::kReady) {
        current = first + lane;
        model_switch(&scheduler, thread.stack_pointer);
        current = -1;
        if (!fault.empty()) throw Stopped{};
      }
      if (thread.state != State::kAtIntrinsic) continue;
      if (intrinsic >= 0 && intrinsic != thread.intrinsic) Fault("a wave diverged");
      intrinsic = thread.intrinsic;
      calls[lane] = thread.call;
      thread.state = State::kReady;
    }
    CountConflicts(first);
    if (intrinsic < 0) return;
    intrinsics[intrinsic].per_wave(calls);
  }
}

void RunWorkgroup() {
  static const std::unique_ptr<char[]> stacks(new char[kMaxThreads * kStackBytes]);
  lds.clear();
  for (uint64_t size : kernel->lds_sizes) {
    lds.push_back({std::vector<uint8_t>(size), std::vector<History>(size)});
  }
  threads.clear();
  for (int i = 0; i < kernel->threads; ++i) {
    // Six registers, then the address to return to, then a gap as if Start had been called.
    void** top = reinterpret_cast<void**>(stacks.get() + (i + 1) * kStackBytes);
    top[-2] = reinterpret_cast<void*>(Start);
    threads.push_back({top - 8, State::kReady, -1, {}, {}, 0, {}});
  }
  for (epoch = 0;; ++epoch) {
    for (int first = 0; first < kernel->threads; first += kernel->wave) RunWave(first);
    const int done = std::count_if(threads.begin(), threads.end(),
                                   [](const Thread& t) { return t.state == State::kDone; });
    if (done == kernel->threads) return;
    if (done) Fault("only some threads reached a barrier");
    for (Thread& thread : threads) thread.state = State::kReady;
  }
}

void CheckOrder(History& byte, int thread, bool is_store) {
  if (byte.is_awaited) Fault("LDS race with a copy that was not waited for");
  if (byte.write_epoch == epoch && byte.writer != thread) Fault("LDS race with a store");
  if (is_store) {
    if (byte.read_epoch == epoch && byte.reader != thread) Fault("LDS race with a load");
    byte.write_epoch = epoch;
    byte.writer = thread;
  } else {
    if (byte.write_epoch < 0) Fault("load of LDS that was never stored");
    byte.reader = byte.read_epoch == epoch && byte.reader != thread ? -1 : thread;
    byte.read_epoch = epoch;
  }
}

uint8_t* Reach(uint64_t pointer, uint64_t size, uint64_t alignment, int thread, bool is_store) {
  const uint64_t tag = pointer >> kTagShift, offset = pointer & kOffsetMask;
  const bool in_lds = tag - kFirstLdsTag < lds.size();
  Memory memory{};
  if (in_lds) {
    memory = {lds[tag - kFirstLdsTag].bytes.data(), lds[tag - kFirstLdsTag].bytes.size(), true};
  } else if (tag - 1 < buffers->size()) {
    memory = (*buffers)[tag - 1];
  }
  if (offset + size > memory.size) {
    Fault(std::string(is_store ? "store" : "load") + " out of bounds, at byte " +
          std::to_string(offset) + " of " + std::to_string(memory.size));
  }
  if (offset % alignment) Fault("misaligned access");
  if (is_store && !memory.writable) Fault("store to an operand");
  for (uint64_t i = 0; in_lds && i < size; ++i) {
    CheckOrder(lds[tag - kFirstLdsTag].history[offset + i], thread, is_store);
  }
  return memory.data + offset;
}

void SetAwaited(const Copy& copy, bool is_awaited) {
  Lds& array = lds.at((copy.to >> kTagShift) - kFirstLdsTag);
  for (size_t i = 0; i < copy.bytes.size(); ++i) {
    array.history[(copy.to & kOffsetMask) + i].is_awaited = is_awaited;
  }
}

}  // namespace

void Fault(const std::string& message) {
  fault = message + " in workgroup " + std::to_string(workgroup);
  if (current >= 0) Wait(State::kDone);  // A fiber has no frames to unwind, and never resumes.
  throw Stopped{};
}

// A copy counts as a store both when it starts and when it is waited for.
void StartCopy(int lane, uint64_t from, uint64_t to, int size) {
  const int thread = first_of_wave + lane;
  const uint8_t* source = Reach(from, size, size, thread, false);
  Reach(to, size, size, thread, true);
  threads[thread].copies.push_back({to, {source, source + size}, threads[thread].marks});
  SetAwaited(threads[thread].copies.back(), true);
}

void MarkCopies() { ++threads[current].marks; }

void AwaitCopies(int marks_left) {
  Thread& thread = threads[current];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->mark < thread.marks - marks_left; ++copy) {
    SetAwaited(*copy, false);
    const size_t size = copy->bytes.size();
    std::memcpy(Reach(copy->to, size, size, current, true), copy->bytes.data(), size);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

std::string Run(const Kernel& to_run, const std::vector<Memory>& memory, uint32_t first,
                uint32_t end) {
  const std::lock_guard<std::mutex> lock(mutex);
  kernel = &to_run;
  buffers = &memory;
  fault.clear();
  // XLA's threads flush subnormals. The kernels are compiled to keep them.
  const unsigned flags = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
  try {
    for (workgroup = first; workgroup < end; ++workgroup) RunWorkgroup();
  } catch (const Stopped&) {
  }
  _mm_setcsr(flags);
  return fault;
}

// What the rewritten IR calls.
extern "C" {

int model_thread() { return current; }
uint32_t model_workgroup() { return workgroup; }
void model_barrier() { Wait(State::kAtBarrier); }

void model_call(int intrinsic, uint8_t* slots) {
  if (intrinsics[intrinsic].per_lane) return intrinsics[intrinsic].per_lane({slots});
  threads[current].intrinsic = intrinsic;
  threads[current].call = {slots};
  Wait(State::kAtIntrinsic);
}

uint8_t* model_access(uint64_t pointer, uint64_t size, uint64_t alignment, int is_store) {
  if (!counted_target.empty() && pointer >> kTagShift >= kFirstLdsTag) {
    threads[current].accesses.push_back({pointer & kOffsetMask, int(size), bool(is_store)});
  }
  return Reach(pointer, size, alignment, current, is_store);
}

// Returns the cycles lost since the last call, and counts those of `target` from now on.
int model_conflicts(const char* target) {
  counted_target = target;
  return std::exchange(conflicts, 0);
}

// The number to pass to model_call, or -1.
int model_intrinsic(const char* name, const char* target) {
  const std::lock_guard<std::mutex> lock(mutex);
  for (auto find : {FindConversion, FindMatrix, FindCopy}) {
    Intrinsic found = find(name, target);
    if (!found.per_lane && !found.per_wave) continue;
    intrinsics.push_back(std::move(found));
    return intrinsics.size() - 1;
  }
  return -1;
}

}  // extern "C"
}  // namespace model
