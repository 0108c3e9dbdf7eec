#include "link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>

namespace headway {
namespace {

constexpr size_t kChunkBytes = 256 << 10;  // It stays in L2 between its two copies.
constexpr size_t kSpareChunks = 16;        // engine/buffers.py counts them.
constexpr size_t kMaxChunks = kMaxQueuedBytes / kChunkBytes;

// Most waits of a decode step are shorter than this. They keep the core, but offer it to others.
constexpr std::chrono::microseconds kSpin{500};

// TCP wakes nobody for fewer bytes than this. A Unix socket pays it no heed.
void wake_at(int socket, int bytes) {
  setsockopt(socket, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
}

int new_event() { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) throw std::system_error(errno, std::generic_category(), "a link cannot be made");
}

Descriptor::~Descriptor() { ::close(fd_); }

Link::Link(int socket)
    : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0)),
      wakes_pump_(new_event()),
      wakes_reader_(new_event()) {
  wake_at(socket_, kChunkBytes);
}

std::string Link::pump() {
  for (;;) {
    std::unique_lock lock(mutex_);
    send_queued();
    const bool has_received = receive_some(), has_unsent = !unsent_.empty();
    if (!failure_.empty()) return failure_;
    lock.unlock();
    if (!has_received) sleep(wakes_pump_, has_unsent);
  }
}

void Link::close() { shutdown(socket_, SHUT_RDWR); }

void Link::set_epoch(uint64_t epoch) {
  epoch_ = epoch;
  eventfd_write(wakes_reader_, 1);
}

void Link::begin_frame(uint64_t epoch, Kind kind, uint64_t size) {
  const Header header{epoch, uint64_t(kind), size};
  to_put_ = sizeof header + size;
  put(&header, sizeof header);
}

void Link::put(const void* data, size_t size) {
  for (auto* from = static_cast<const char*>(data); size > 0;) {
    if (!writing_.bytes) {
      const std::lock_guard lock(mutex_);
      writing_ = new_chunk();
    }
    const size_t count = std::min(size, kChunkBytes - writing_.end);
    std::memcpy(&writing_.bytes[writing_.end], from, count);
    writing_.end += count;
    from += count;
    size -= count;
    to_put_ -= count;
    if (to_put_ == 0 || writing_.end == kChunkBytes) flush();
  }
}

void Link::flush() {
  const std::lock_guard lock(mutex_);
  const bool was_idle = unsent_.empty();
  unsent_.push_back(std::move(writing_));
  if (unsent_.size() > kMaxChunks) fail("the peer has left too much unread");
  if (!failure_.empty()) unsent_.clear();  // The next wait says so.
  if (!was_idle) return;
  send_queued();
  if (!unsent_.empty()) eventfd_write(wakes_pump_, 1);
}

uint64_t Link::open_frame(uint64_t epoch, Kind kind, uint64_t least, uint64_t most) {
  reading_epoch_ = epoch;
  do {
    while (to_get_ > 0) to_get_ -= take(nullptr, to_get_);
    while (header_bytes_ < sizeof header_) {
      char* rest = reinterpret_cast<char*>(&header_) + header_bytes_;
      header_bytes_ += take(rest, sizeof header_ - header_bytes_);
    }
    header_bytes_ = 0;
    to_get_ = header_.size;
    const bool is_due = header_.kind == uint64_t(kind) && least <= to_get_ && to_get_ <= most;
    if (header_.epoch == epoch ? !is_due : to_get_ > kMaxQueuedBytes) refuse_frame();
  } while (header_.epoch != epoch);
  return to_get_;
}

void Link::get(void* data, size_t size) {
  if (size > to_get_) refuse_frame();
  for (auto* to = static_cast<char*>(data); size > 0;) {
    const size_t count = take(to, size);
    to += count;
    size -= count;
    to_get_ -= count;
  }
}

// What follows a wrong frame cannot be told from noise, so the link ends.
void Link::refuse_frame() {
  const std::lock_guard lock(mutex_);
  fail("it sent a frame of the wrong kind or size");
  unread_.clear();
  recycle(reading_);
  throw BadFrame("a peer sent a frame of the wrong kind or size");
}

// At least one byte. With no `data`, they are dropped.
size_t Link::take(char* data, size_t most) {
  if (epoch_ != reading_epoch_) throw LinkEnded("the epoch has ended");
  if (reading_.size() == 0) wait_for_bytes();
  const size_t count = std::min(most, reading_.size());
  if (data) std::memcpy(data, &reading_.bytes[reading_.begin], count);
  reading_.begin += count;
  return count;
}

// It keeps the lock, so that `pump` takes no bytes from under it, and does that one's work too.
void Link::wait_for_bytes() {
  const std::lock_guard lock(mutex_);
  recycle(reading_);
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (unread_.empty() && !receive_some()) {
    if (!failure_.empty()) throw LinkEnded("a link to a peer has failed: " + failure_);
    if (epoch_ != reading_epoch_) throw LinkEnded("the epoch has ended");
    send_queued();
    if (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
      continue;
    }
    is_waiting_ = true;
    wake_at(socket_, 1);
    sleep(wakes_reader_, !unsent_.empty());
    wake_at(socket_, kChunkBytes);
    is_waiting_ = false;
  }
  reading_ = std::move(unread_.front());
  unread_.pop_front();
}

void Link::sleep(int wake_up, bool has_unsent) const {
  pollfd watched[] = {{socket_, short(POLLIN | (has_unsent ? POLLOUT : 0)), 0},
                      {wake_up, POLLIN, 0}};
  eventfd_t count;
  if (poll(watched, 2, -1) > 0 && watched[1].revents) eventfd_read(wake_up, &count);
}

Link::Chunk Link::new_chunk() {
  if (spare_.empty()) return {std::unique_ptr<char[]>(new char[kChunkBytes])};
  Chunk chunk = std::move(spare_.back());
  spare_.pop_back();
  return chunk;
}

void Link::recycle(Chunk& chunk) {
  if (chunk.bytes && spare_.size() < kSpareChunks) spare_.push_back({std::move(chunk.bytes)});
  chunk = {};
}

void Link::send_queued() {
  while (!unsent_.empty()) {
    Chunk& chunk = unsent_.front();
    const ssize_t sent =
        send(socket_, &chunk.bytes[chunk.begin], chunk.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) fail(std::generic_category().message(errno));
    if (sent < 0) return;
    chunk.begin += sent;
    if (chunk.size() > 0) return;
    recycle(chunk);
    unsent_.pop_front();
  }
}

bool Link::receive_some() {
  if (unread_.size() > kMaxChunks) fail("it has sent more than any step needs");
  if (!failure_.empty()) return false;
  if (unread_.empty() || unread_.back().end == kChunkBytes) unread_.push_back(new_chunk());
  Chunk& chunk = unread_.back();
  const ssize_t got = recv(socket_, &chunk.bytes[chunk.end], kChunkBytes - chunk.end, MSG_DONTWAIT);
  if (got > 0) {
    chunk.end += got;
    return true;
  }
  if (got == 0 || errno != EAGAIN)
    fail(got ? std::generic_category().message(errno) : "it is closed");
  if (chunk.size() == 0) {
    recycle(chunk);
    unread_.pop_back();
  }
  return false;
}

void Link::fail(const std::string& cause) {
  if (failure_.empty()) failure_ = cause;
  close();
}

}  // namespace headway
