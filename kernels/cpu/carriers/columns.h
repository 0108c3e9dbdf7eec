// One rank's side of a product that the ranks divide by columns. Each computes its part for the
// rows of them all, so that the group reads each weight once.
#pragma once

#include "dispatch.h"

namespace headway {

class Columns {
 public:
  // This rank is the member with that index, among itself and its peers in order of rank.
  Columns(uint64_t epoch, int64_t member, int64_t own_rows, std::vector<Peer> peers);

  // Sends `count` rows to every peer, and waits for theirs. `all` gets those, and then the peers'.
  // Returns how many that is.
  int64_t spread(const float* x, int64_t count, int64_t depth, const NarrowRows& narrow,
                 float* all);
  // `part` has this member's columns of those rows. Member m has those from edges[m] to the next.
  // Waits for the others, and does with `out` what a Product does.
  void join(const float* part, const std::vector<int64_t>& edges, float scale, bool accumulate,
            float* out);

  int64_t members() const { return peers_.size() + 1; }
  int64_t most_rows() const;
  int64_t own_count() const { return own_count_; }
  int64_t all_count() const;
  const int64_t member, own_rows;

 private:
  const uint64_t epoch_;
  const std::vector<Peer> peers_;
  int64_t own_count_ = 0;
  std::vector<int64_t> counts_;  // The rows that each peer has sent.
};

}  // namespace headway
