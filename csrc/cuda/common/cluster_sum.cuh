// Adds up sums over the blocks of a cluster, and gives every block the totals. The blocks' shares
// are added in the order of their ranks, so all blocks get the same bits on every run.
#pragma once

#include "cuda/common/cluster_exchange.cuh"
#include "cuda/common/sums.cuh"

namespace ne::cuda {

// Every thread calls open at the kernel's start. It later calls exchange, once, or takes that
// function's steps itself. The thread that sent a sum's share may then read its total.
template <class Real>
struct ClusterSum {
  Real* shares;  // [blocks][pitch], in shared memory
  // As copies, `pitch` and `blocks` would stay in registers, and the shared tile kernel would
  // spill.
  const int& pitch;
  const uint32_t& blocks;
  int rank;

  static NE_INLINE void open(uint32_t all_shares) {
    ClusterExchange::open(all_shares * sizeof(Real));
  }

  // The threads take turns to send share(j), the block's share of sum j.
  template <class Share>
  NE_INLINE void exchange(int count, Share&& share) const {
    ClusterExchange::wait_until_open();
    for (int j = threadIdx.x; j < count; j += blockDim.x) send(j, share(j));
    if (threadIdx.x < count) ClusterExchange::wait_for_delivery();
  }

  NE_INLINE void send(int j, Real share) const {
    ClusterExchange::send_to_all(&shares[rank * pitch + j], share, blocks);
  }

  NE_INLINE Real total(int j) const { return column_total(shares + j, blocks, pitch); }
};

}  // namespace ne::cuda
