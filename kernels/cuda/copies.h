// Copies between tensors and the host, for the expert exchange and KV transfer, and between
// tensors.
#pragma once

#include "context.h"
#include "rows.h"

namespace headway {
inline namespace HEADWAY_MODULE {

class Copies {
 public:
  explicit Copies(Context& context) : context_(context) {}

  void wait() {
    context_.select();
    context_.wait();
  }

  void read(In tensor, In host) {
    require(tensor.bytes() == host.bytes(), "a tensor and its host copy differ in size");
    context_.select();
    context_.download(host.host_memory("the copy"), device(tensor), host.bytes());
  }

  void write(In tensor, In host) {
    require(tensor.bytes() == host.bytes(), "a tensor and its host copy differ in size");
    context_.select();
    context_.upload(device(tensor), host.host_memory("the copy"), host.bytes());
  }

  // These rows of a float32 tensor that is seen as [any, the width of `host`].
  void read_rows(In tensor, In indices, In host) {
    if (indices.size(0) == 0) return;
    const Rows rows = stage_rows(tensor, indices, host);
    gather_rows(context_.stream, rows.matrix, rows.indices, host.size(0), host.size(1),
                rows.packed);
    context_.download(rows.host, rows.packed, host.bytes());
  }

  void write_rows(In tensor, In indices, In host) {
    if (indices.size(0) == 0) return;
    const Rows rows = stage_rows(tensor, indices, host);
    context_.upload(rows.packed, rows.host, host.bytes());
    scatter_rows(context_.stream, rows.packed, rows.indices, host.size(0), host.size(1),
                 rows.matrix);
  }

  // `count` rows of one float32 matrix, from row `first` on, into another from row `at` on.
  void copy_rows(In source, int first, In target, int at, int count) {
    const size_t width = source.size(1);
    require(std::min({first, at, count}) >= 0 && count <= source.size(0) - first &&
                count <= target.size(0) - at,
            "the rows lie beyond a tensor");
    require(source.bytes() == source.size(0) * width * 4 &&
                target.bytes() == target.size(0) * width * 4,
            "the tensors must be float32 matrices of one width");
    context_.select();
    check(cudaMemcpyAsync(static_cast<float*>(device(target)) + at * width,
                          static_cast<float*>(device(source)) + first * width, count * width * 4,
                          cudaMemcpyDeviceToDevice, context_.stream),
          "a copy of rows");
  }

  // These blocks of a cache, as the rows of `host`. Any thread may call the two, during a forward
  // pass too: they use the thread's own stream and no scratch, and are complete when they return.
  void read_blocks(In cache, In blocks, In host) const { move_blocks(cache, blocks, host, true); }
  void write_blocks(In cache, In blocks, In host) const { move_blocks(cache, blocks, host, false); }

 private:
  struct Rows {
    float *matrix, *host, *packed;
    const int32_t* indices;
  };

  void* device(In tensor) const { return tensor.device_memory("the tensor", context_.gpu); }

  Rows stage_rows(In tensor, In indices, In host) {
    const int count = indices.size(0), width = host.size(1);
    require(width > 0, "rows are empty");
    const int32_t* checked = indices.within("rows", count, 0, tensor.bytes() / 4 / width);
    context_.select();
    return {static_cast<float*>(device(tensor)), host.on_host<float>("the copy", {count, width}),
            context_.scratch<float>("packed", int64_t(bucket(count)) * width),
            context_.stage("indices", checked, count)};
  }

  void move_blocks(In cache, In blocks, In host, bool to_host) const {
    const int count = blocks.size(0);
    const size_t size = count ? host.bytes() / count : 1;
    require(size > 0 && cache.bytes() % size == 0, "the cache is not made of blocks of this size");
    const int32_t* ids = blocks.within("blocks", count, 0, cache.bytes() / size);
    char* pool = static_cast<char*>(device(cache));
    auto* rows = host.on_host<uint8_t>("the copy", {count, kAny});
    context_.select();
    for (int first = 0, end = 1; first < count; first = end++) {
      while (end < count && ids[end] == ids[end - 1] + 1) ++end;  // Neighbours go as one.
      void *there = pool + ids[first] * size, *here = rows + first * size;
      check(cudaMemcpyAsync(to_host ? here : there, to_host ? there : here, (end - first) * size,
                            to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice,
                            cudaStreamPerThread),
            "a copy of KV blocks");
    }
    check(cudaStreamSynchronize(cudaStreamPerThread), "a copy of KV blocks");
  }

  Context& context_;
};

}  // namespace HEADWAY_MODULE
}  // namespace headway
