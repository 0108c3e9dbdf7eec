// One rank's side of the expert exchange through memory that the ranks of a host share.
//
// The segment holds one batch: x [rows, width], ids [rows, top_k] and out [rows, top_k, width].
// Each member writes its tokens into rows of its own. Every member then runs its experts on the
// whole batch in place. A slot of `out` belongs to one expert, so no two write to the same one.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "../pool.h"

namespace headway {

constexpr int kMaxMembers = 31;  // Each has a bit in a futex word.

struct SegmentShape {
  int64_t rows, width, top_k;

  static constexpr int64_t kX = 4096;  // Byte offsets. The words that members wait on come first.
  int64_t ids() const { return kX + rows * width * 4; }
  int64_t out() const { return (ids() + rows * top_k * 4 + 63) / 64 * 64; }
  int64_t bytes() const { return out() + rows * top_k * width * 4; }
};

// The threads of one member, and of all the members together.
struct Cores {
  int own, total;
};

// A turn is `send` by each member that has tokens, `gather` and `give_back` by all, and `collect`
// by the senders. Only `abort` may be called from another thread.
class Segment {
 public:
  Segment(int fd, SegmentShape shape, int member, int members, Cores cores, Pool& pool);
  Segment(const Segment&) = delete;
  ~Segment();

  // Starts a step. This member owns `rows` rows from `first_row`; `senders` has a bit for each
  // member that owns any.
  void begin(int64_t first_row, int64_t rows, uint32_t senders);
  // Lends this member's cores to the others, until the next step.
  void end();

  // Fills this member's rows with `count` tokens, and the rest of them with no expert.
  void send(const float* x, const int32_t* ids, int64_t count);
  // Waits for every sender's tokens. False if the epoch has ended.
  bool gather();
  // Says that this member's experts have filled their slots.
  void give_back();
  // Waits for every member's results. False if the epoch has ended.
  bool collect();
  // Copies the results of this member's first `count` rows.
  void copy_results(float* out, int64_t count) const;

  // Ends every wait, now and later, of every member.
  void abort();

  int64_t own_rows() const { return rows_; }
  const SegmentShape shape;

 private:
  using Word = std::atomic<uint32_t>;
  struct Words {
    alignas(64) Word sent;       // Counts `send`s.
    alignas(64) Word done;       // Counts `give_back`s.
    alignas(64) Word computing;  // A bit for each member that is using its cores.
  };

  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }
  Words& words() const { return *at<Words>(0); }

  void arrive(Word& counter, uint32_t target, uint32_t waiters);
  bool wait(Word& counter, uint32_t target);
  void lend_cores();
  void borrow_core(int thread);
  void stop();

  const uint32_t bit_, everyone_;
  const Cores cores_;
  Pool& pool_;
  char* memory_;
  std::vector<std::thread> borrowers_;
  int64_t first_row_ = 0, rows_ = 0;
  uint32_t senders_ = 0;
  uint32_t sent_target_ = 0, done_target_ = 0;  // What the counters read when this turn is whole.
};

}  // namespace headway
