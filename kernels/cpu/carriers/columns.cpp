#include "columns.h"

#include <numeric>

namespace headway {

Columns::Columns(uint64_t epoch, int64_t member, int64_t own_rows, std::vector<Peer> peers)
    : member(member),
      own_rows(own_rows),
      epoch_(epoch),
      peers_(std::move(peers)),
      counts_(peers_.size()) {}

int64_t Columns::most_rows() const {
  int64_t rows = own_rows;
  for (const Peer& peer : peers_) rows += peer.rows;
  return rows;
}

int64_t Columns::all_count() const {
  return std::accumulate(counts_.begin(), counts_.end(), own_count_);
}

int64_t Columns::spread(const float* x, int64_t count, int64_t depth, const NarrowRows& narrow,
                        float* all) {
  const int64_t row_bytes = narrow.row_bytes();
  for (const Peer& peer : peers_) {
    if (own_rows == 0) break;
    peer.link->begin_frame(epoch_, Kind::kInputs, count * row_bytes);
    for (int64_t row = 0; row < count; ++row) narrow.put(*peer.link, x + row * depth);
  }
  own_count_ = count;
  all = std::copy_n(x, count * depth, all);
  for (size_t p = 0; p < peers_.size(); ++p) {
    if (peers_[p].rows == 0) continue;
    Link& link = *peers_[p].link;
    const int64_t size = link.open_frame(epoch_, Kind::kInputs, 0, peers_[p].rows * row_bytes);
    counts_[p] = ceil_div(size, row_bytes);
    for (int64_t row = 0; row < counts_[p]; ++row, all += depth) narrow.get(link, all);
  }
  return all_count();
}

void Columns::join(const float* part, const std::vector<int64_t>& edges, float scale,
                   bool accumulate, float* out) {
  const int64_t own_width = edges[member + 1] - edges[member];
  const float* theirs = part + own_count_ * own_width;
  for (size_t p = 0; p < peers_.size(); ++p) {
    const int64_t floats = counts_[p] * own_width;
    if (floats == 0) continue;
    peers_[p].link->begin_frame(epoch_, Kind::kColumns, 4 * floats);
    peers_[p].link->put(theirs, 4 * floats);
    theirs += floats;
  }
  for (int64_t turn = 0; turn < members(); ++turn) {  // Its own part first, while the others come.
    const int64_t from = (member + turn) % members(), width = edges[from + 1] - edges[from];
    const uint64_t size = 4 * own_count_ * width;
    if (size == 0) continue;
    Link* link = turn ? peers_[from - (from > member)].link : nullptr;
    if (link) link->open_frame(epoch_, Kind::kColumns, size, size);
    thread_local Scratch scratch;
    float* arrived = scratch.floats(width);
    for (int64_t row = 0; row < own_count_; ++row) {
      if (link) link->get(arrived, 4 * width);
      const float* products = link ? arrived : part + row * width;
      float* to = out + row * edges.back() + edges[from];
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec scaled = load(products + i, width - i) * scale;
        store(to + i, accumulate ? load(to + i, width - i) + scaled : scaled, width - i);
      }
    }
  }
}

}  // namespace headway
