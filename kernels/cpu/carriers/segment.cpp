#include "segment.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <system_error>

namespace headway {
namespace {

// One bit of each word says that the epoch has ended. In a counter it is the lowest, so that the
// count, which goes up in twos, can wrap around.
constexpr uint32_t kComputingAborted = 1u << kMaxMembers, kCounterAborted = 1, kCount = 2;

// Sleeping and waking takes longer than this, so a shorter wait keeps its core.
constexpr std::chrono::microseconds kSpin{15};

// Sleeps while the word has this value, until a wake that names one of `bits`.
void sleep_on(std::atomic<uint32_t>& word, uint32_t value, uint32_t bits) {
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, value, nullptr, nullptr, bits);
}

void wake(std::atomic<uint32_t>& word, uint32_t bits) {
  if (bits) syscall(SYS_futex, &word, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, bits);
}

bool reached(uint32_t counter, uint32_t target) {
  return counter & kCounterAborted || int32_t(counter - target) >= 0;
}

}  // namespace

Segment::Segment(int fd, SegmentShape shape, int member, int members, Cores cores, Pool& pool)
    : shape(shape),
      bit_(1u << member),
      everyone_((1u << members) - 1),
      cores_(cores),
      pool_(pool),
      memory_(static_cast<char*>(
          mmap(nullptr, shape.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0))) {
  if (memory_ == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  try {
    for (int thread = cores.own; thread < cores.total; ++thread) {
      borrowers_.emplace_back([this, thread] { borrow_core(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Segment::~Segment() { stop(); }

void Segment::stop() {
  abort();
  for (auto& borrower : borrowers_) borrower.join();
  munmap(memory_, shape.bytes());
}

void Segment::abort() {
  words().sent |= kCounterAborted;
  words().done |= kCounterAborted;
  words().computing |= kComputingAborted;
  for (Word* word : {&words().sent, &words().done, &words().computing}) wake(*word, everyone_);
}

void Segment::begin(int64_t first_row, int64_t rows, uint32_t senders) {
  first_row_ = first_row;
  rows_ = rows;
  senders_ = senders;
  words().computing |= bit_;
  wake(words().computing, bit_);
}

void Segment::end() { lend_cores(); }

void Segment::send(const float* x, const int32_t* ids, int64_t count) {
  int32_t* own_ids = at<int32_t>(shape.ids()) + first_row_ * shape.top_k;
  std::copy_n(x, count * shape.width, at<float>(shape.kX) + first_row_ * shape.width);
  std::copy_n(ids, count * shape.top_k, own_ids);
  std::fill(own_ids + count * shape.top_k, own_ids + rows_ * shape.top_k, -1);
  arrive(words().sent, sent_target_ + kCount * __builtin_popcount(senders_), everyone_);
}

bool Segment::gather() {
  sent_target_ += kCount * __builtin_popcount(senders_);
  return wait(words().sent, sent_target_);
}

void Segment::give_back() {
  done_target_ += kCount * __builtin_popcount(everyone_);
  arrive(words().done, done_target_, senders_);
}

bool Segment::collect() { return wait(words().done, done_target_); }

void Segment::copy_results(float* out, int64_t count) const {
  const int64_t row = shape.top_k * shape.width;
  std::copy_n(at<float>(shape.out()) + first_row_ * row, count * row, out);
}

// The last member to arrive wakes the waiters. It takes their cores back for them first, so that
// each has somewhere to run.
void Segment::arrive(Word& counter, uint32_t target, uint32_t waiters) {
  if (counter.fetch_add(kCount) + kCount != target) return;
  words().computing |= waiters;
  wake(counter, waiters & ~bit_);
}

bool Segment::wait(Word& counter, uint32_t target) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (!reached(counter, target) && std::chrono::steady_clock::now() < deadline) {
  }
  for (uint32_t seen; !reached(seen = counter, target);) {
    lend_cores();
    sleep_on(counter, seen, bit_);
  }
  const uint32_t computing = words().computing.fetch_or(bit_) | bit_;
  if (computing != everyone_) wake(words().computing, bit_);
  return !(counter & kCounterAborted);
}

void Segment::lend_cores() {
  const uint32_t others = words().computing.fetch_and(~bit_) & ~bit_;
  wake(words().computing, others);
}

// The members that are computing share all the cores. This thread helps the pool while this
// member's share is more than `thread`, and sleeps otherwise.
void Segment::borrow_core(int thread) {
  const Pool::Borrower borrower(pool_);
  for (uint64_t seen = 0;;) {
    const uint32_t computing = words().computing;
    if (computing & kComputingAborted) return;
    if (!(computing & bit_) || thread >= cores_.total / __builtin_popcount(computing)) {
      sleep_on(words().computing, computing, bit_);
    } else if (!pool_.help_once(seen)) {
      std::this_thread::yield();
    }
  }
}

}  // namespace headway
