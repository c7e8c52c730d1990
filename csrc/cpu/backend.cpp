#include "cpu/backend.h"

#include <ATen/Version.h>

#include "cpu/kernels.h"

namespace ne::cpu {
namespace {

struct Kernels {
  const char* name;
  void (*elementwise)(const ElementwisePlan&);
  void (*normalize)(const NormalizePlan&);
};

const Kernels& kernels() {
  static const Kernels chosen = []() -> Kernels {
#ifdef __x86_64__
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return {"AVX512", AVX512::run, AVX512::run};
    if (capability == "AVX2") return {"AVX2", AVX2::run, AVX2::run};
#endif
    return {"DEFAULT", DEFAULT::run, DEFAULT::run};
  }();
  return chosen;
}

}  // namespace

const char* instruction_set() { return kernels().name; }

void run(const ElementwisePlan& plan) { kernels().elementwise(plan); }
void run(const NormalizePlan& plan) { kernels().normalize(plan); }

}  // namespace ne::cpu
