// One rank's end of a byte stream to a peer, and the frames on it.
//
// A frame is three little-endian 64-bit words (epoch, kind, size) and then that many bytes. Both
// ranks know which frame comes next, so a reader names the kind and the most that it will take.
//
// Sending never waits: what the socket does not take is queued. `pump`, on a thread of its own,
// moves bulk data while the rank computes. A rank that waits for a frame reads the socket itself,
// since waking another thread takes longer than a small frame does.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace headway {

constexpr uint64_t kMaxQueuedBytes = uint64_t{8} << 30;  // Each way, and so in one frame.

enum class Kind : uint64_t { kArray = 1, kTokens, kResults, kInputs, kColumns };

// The link has failed, or is no longer in the epoch.
struct LinkEnded : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The peer sent something other than the frame that was due.
struct BadFrame : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Descriptor {
 public:
  explicit Descriptor(int fd);  // Throws if it is negative.
  Descriptor(const Descriptor&) = delete;
  ~Descriptor();
  operator int() const { return fd_; }

 private:
  const int fd_;
};

// One thread at a time writes and reads frames. Any thread may call the other methods.
class Link {
 public:
  explicit Link(int socket);  // It keeps a duplicate.

  // Returns once the link has failed or been closed, with the cause.
  std::string pump();
  void close();
  // Ends every wait in another epoch, now and later. 0 is no epoch.
  void set_epoch(uint64_t epoch);
  bool is_waiting() const { return is_waiting_; }

  // `put` must follow, for exactly so many bytes in all. The last of them sends the frame.
  void begin_frame(uint64_t epoch, Kind kind, uint64_t size);
  void put(const void* data, size_t size);

  // Waits for the next frame of this epoch, and returns its size. It drops what is left of the last
  // frame, and those of other epochs.
  uint64_t open_frame(uint64_t epoch, Kind kind, uint64_t least, uint64_t most);
  void get(void* data, size_t size);

 private:
  struct Header {
    uint64_t epoch, kind, size;
  };
  struct Chunk {
    std::unique_ptr<char[]> bytes;
    size_t begin = 0, end = 0;  // Of those that have yet to be used.
    size_t size() const { return end - begin; }
  };

  void flush();
  [[noreturn]] void refuse_frame();
  size_t take(char* data, size_t most);
  void wait_for_bytes();
  void sleep(int wake_up, bool has_unsent) const;

  // These need `mutex_`.
  Chunk new_chunk();
  void recycle(Chunk& chunk);
  void send_queued();
  bool receive_some();
  void fail(const std::string& cause);

  const Descriptor socket_, wakes_pump_, wakes_reader_;
  std::atomic<uint64_t> epoch_{0};
  std::atomic<bool> is_waiting_{false};

  std::mutex mutex_;
  std::deque<Chunk> unsent_, unread_;
  std::vector<Chunk> spare_;
  std::string failure_;

  Chunk writing_, reading_;
  uint64_t to_put_ = 0, to_get_ = 0;  // Of the present frames.
  uint64_t reading_epoch_ = 0;
  Header header_{};  // An epoch can end in the middle of one.
  size_t header_bytes_ = 0;
};

}  // namespace headway
