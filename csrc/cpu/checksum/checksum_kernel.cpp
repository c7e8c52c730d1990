// Each pair of words gets a random key for its place in a block, and the product of the two is
// added. Then each block's sum is scrambled with the block's place. So a permutation shows too, and
// two different contents agree with a chance of about 2^-32 at worst. Only memory limits the speed.
#include <c10/util/hash.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <random>

#include "cpu/common/parallel.h"
#include "cpu/kernels.h"
#include "cpu/tuning.h"

namespace ne::cpu::CPU_CAPABILITY {
namespace {

constexpr int kChecksumPairs = 512, kChecksumWords = 2 * kChecksumPairs;
using ChecksumKeys = std::array<uint32_t, kChecksumWords>;

// A pair is a word of each half, so that the loop needs no shuffles.
uint64_t sum_of_block(const uint32_t* words, const ChecksumKeys& keys) {
  uint64_t sum = 0;
  for (int i = 0; i < kChecksumPairs; ++i) {
    const uint32_t first = words[i] + keys[i];
    const uint32_t second = words[kChecksumPairs + i] + keys[kChecksumPairs + i];
    sum += uint64_t{first} * second;
  }
  return sum;
}

}  // namespace

void run(const ChecksumPlan& plan) {
  static const ChecksumKeys keys = [] {
    ChecksumKeys drawn;
    std::generate(drawn.begin(), drawn.end(), std::mt19937());
    return drawn;
  }();
  std::atomic<uint64_t> total = 0;
  const int64_t blocks = ceil_div(plan.count, int64_t{kChecksumWords});
  parallel_for(0, blocks, tuning::kGrain / kChecksumWords, [&](int64_t first, int64_t end) {
    uint64_t sum = 0;
    for (int64_t block = first; block < end; ++block) {
      const uint32_t* words = plan.words + block * kChecksumWords;
      const int64_t left = plan.count - block * kChecksumWords;
      ChecksumKeys padded;
      if (left < kChecksumWords) {
        padded.fill(0);
        words = static_cast<uint32_t*>(std::memcpy(padded.data(), words, left * sizeof(*words)));
      }
      sum += c10::twang_mix64(sum_of_block(words, keys) ^ c10::twang_mix64(block));
    }
    total += sum;
  });
  *plan.result = total;
}

}  // namespace ne::cpu::CPU_CAPABILITY
