// A lane-level model of an AMD GPU, which runs a kernel's LLVM IR after it is compiled for the
// host.

#ifndef JAX_MX_TESTS_ROCM_MODEL_MODEL_H_
#define JAX_MX_TESTS_ROCM_MODEL_MODEL_H_

#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

namespace model {

// The operands and the result of one lane's call to an intrinsic, each in a slot of its own.
struct Call {
  static constexpr int kSlot = 128;
  uint8_t* slots;

  uint8_t* result() const { return slots; }
  uint8_t* operand(int i) const { return slots + (i + 1) * kSlot; }
  template <typename T>
  T get(int i, int element = 0) const {
    T value;
    std::memcpy(&value, operand(i) + element * sizeof(T), sizeof(T));
    return value;
  }
};

// One of the two is set. In a wave, the call of an inactive lane has no slots.
struct Intrinsic {
  std::function<void(Call)> per_lane;
  std::function<void(const std::vector<Call>&)> per_wave;
};

// The meaning of `llvm.amdgcn.<name>` on `target`. Empty if the target has no such instruction.
Intrinsic FindConversion(const std::string& name, const std::string& target);
Intrinsic FindMatrix(const std::string& name, const std::string& target);
Intrinsic FindCopy(const std::string& name, const std::string& target);

// Copies to LDS. The bytes may not be touched from the start of one until its thread has waited.
void StartCopy(int lane, uint64_t from, uint64_t to, int size);  // For a lane of the running wave.
void MarkCopies();
void AwaitCopies(int marks_left);

// Stops the running kernel.
[[noreturn]] void Fault(const std::string& message);

struct Access {
  uint64_t offset;
  int size;
  bool is_store;
};

// The cycles that bank conflicts add to one access of LDS by every lane of a wave.
int ExtraCycles(const std::string& target, const std::vector<Access>& lanes);

struct Memory {
  uint8_t* data;
  uint64_t size;
  uint64_t writable;
};

struct Kernel {
  void (*entry)();
  int wave;
  int threads;
  std::vector<uint64_t> lds_sizes;
};

// Runs workgroups `first` to `end`, and returns the first fault, or an empty string.
std::string Run(const Kernel& kernel, const std::vector<Memory>& buffers, uint32_t first,
                uint32_t end);

}  // namespace model

#endif  // JAX_MX_TESTS_ROCM_MODEL_MODEL_H_
