// Runs the test that the argument names. tests/ops/test_cuda_host.py builds this.
#include "harness.h"

void check_launch_limits() {
  CHECK(device.blocks > 0 && device.blocks <= INT32_MAX);
  CHECK(device.threads > 0 && device.threads <= 768 && device.threads % kWarp == 0);
  CHECK(device.shared_bytes <= device.allowed_shared_bytes);
  CHECK(device.allowed_shared_bytes <= (device.ptx_version >= 80 ? 99 : 64) << 10);
  CHECK(device.blocks_in_cluster <= size_t(device.cluster_blocks));
  CHECK(device.blocks % device.blocks_in_cluster == 0);
}

TEST(a_divider_divides_every_index) {
  for (int draw = 0; draw < 100000; ++draw) {
    const uint32_t divisor = (generator() >> (1 + draw % 31)) + (draw % 31 > 0),
                   any = generator() / 2;
    if (divisor == 0) continue;
    const uint32_t multiple = any / divisor * divisor;
    for (const uint32_t index : {any, multiple, multiple - (multiple > 0), uint32_t{INT32_MAX}}) {
      CHECK(divide(Divider::by(divisor), index) == index / divisor);
    }
  }
}

int main(int, char** arguments) { all_tests.at(arguments[1])(); }
