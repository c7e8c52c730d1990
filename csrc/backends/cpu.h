// Runs plans on the CPU with the same instruction set as ATen. The environment variable
// ATEN_CPU_CAPABILITY can lower it.
#pragma once

#include <ATen/Version.h>

#include "cpu/kernels.h"

namespace ne::cpu {

// "DEFAULT", "AVX2" or "AVX512".
inline std::string_view instruction_set() {
  static const std::string atens = at::get_cpu_capability();
  return atens == std::string_view("AVX2") || atens == std::string_view("AVX512")
             ? std::string_view(atens)
             : "DEFAULT";
}

template <class Plan>
auto run(const Plan& plan) {
#ifdef __x86_64__
  if (instruction_set() == "AVX512") return AVX512::run(plan);
  if (instruction_set() == "AVX2") return AVX2::run(plan);
#endif
  return DEFAULT::run(plan);
}

}  // namespace ne::cpu
