// Which lanes LDS serves together, and whether they meet in a bank.

#include <algorithm>
#include <map>
#include <set>

#include "model.h"

namespace model {
namespace {

// gfx950 serves a 128-bit load to lanes {0-3, 12-15, 20-27}, then {4-11, 16-19, 28-31}, and gfx942
// to {0-3, 20-23}, {4-7, 16-19}, {8-11, 28-31} and {12-15, 24-27}; then both the same plus 32.
// Every other access goes to consecutive lanes, as many as fill the banks.
int Phase(const std::string& target, const Access& access, int lane, int banks) {
  const int quad = lane % 32 / 4;
  if (access.size >= 16 && !access.is_store) {
    if (target == "gfx950") return lane / 32 * 2 + "01101001"[quad] - '0';
    if (target == "gfx942") return lane / 32 * 4 + "01231032"[quad] - '0';
  }
  return lane / std::min(32, 4 * banks / std::clamp(access.size, 4, 16));
}

}  // namespace

int ExtraCycles(const std::string& target, const std::vector<Access>& lanes) {
  const Access& kind = lanes[0];
  // gfx950's second 32 banks count only for loads of 64 bits or more.
  const bool is_wide = target == "gfx950" && kind.size >= 8 && !kind.is_store;
  const int banks = is_wide || target == "gfx1250" ? 64 : 32;
  std::map<std::pair<int, int>, std::set<uint64_t>> words;
  std::map<int, size_t> cycles;
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    const int phase = Phase(target, kind, lane, banks);
    for (int i = 0; i < std::min(kind.size, 16); i += 4) {
      const uint64_t word = (lanes[lane].offset + i) / 4;
      std::set<uint64_t>& met = words[{phase, word % banks}];
      met.insert(word);
      cycles[phase] = std::max(cycles[phase], met.size());
    }
  }
  int extra = 0;
  for (const auto& [phase, count] : cycles) extra += count - 1;
  return extra;
}

}  // namespace model
