#include "llama/snapshots.h"

#include <cstring>

#include "base/error.h"
#include "llama-io.h"
#include "llama/memory_kinds.h"

namespace millrace::llama {
namespace {

// Parts of tensors, each with its place in a snapshot.
struct TensorParts {
  std::vector<ggml_tensor*> tensors;
  std::vector<std::size_t> offsets;
  std::vector<std::size_t> sizes;
  std::vector<std::size_t> places;

  void add(ggml_tensor* tensor, std::size_t offset, std::size_t size, std::size_t place) {
    tensors.push_back(tensor);
    offsets.push_back(offset);
    sizes.push_back(size);
    places.push_back(place);
  }
};

class SnapshotWriter final : public llama_io_write_i {
 public:
  explicit SnapshotWriter(Snapshot* to) : to_(to) {}  // With null, it only counts.

  void write(const void* from, std::size_t count) override {
    if (to_ != nullptr) std::memcpy(to_->data() + bytes_, from, count);
    bytes_ += count;
  }
  void write_tensor(ggml_tensor* tensor, std::size_t offset, std::size_t count) override {
    if (is_absent(tensor)) return;
    if (to_ != nullptr) parts.add(tensor, offset, count, bytes_);
    bytes_ += count;
  }
  std::size_t n_bytes() override { return bytes_; }

  TensorParts parts;

 private:
  Snapshot* to_;
  std::size_t bytes_ = 0;
};

class SnapshotReader final : public llama_io_read_i {
 public:
  explicit SnapshotReader(const Snapshot& from) : from_(from) {}

  void read(void* to, std::size_t count) override { std::memcpy(to, from_.data() + take(count), count); }
  void read_tensor(ggml_tensor* tensor, std::size_t offset, std::size_t count) override {
    if (!is_absent(tensor)) parts.add(tensor, offset, count, take(count));
  }
  std::size_t n_bytes() override { return bytes_; }

  TensorParts parts;

 private:
  std::size_t take(std::size_t count) {
    MILLRACE_CHECK(count <= from_.size() - bytes_);
    return std::exchange(bytes_, bytes_ + count);
  }

  const Snapshot& from_;
  std::size_t bytes_ = 0;
};

}  // namespace

Snapshot take_snapshot(const llama_memory_i& cache, int slot) {
  SnapshotWriter counter(nullptr);
  cache.state_write(counter, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
  Snapshot snapshot(counter.n_bytes());
  SnapshotWriter writer(&snapshot);
  cache.state_write(writer, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
  const TensorParts& parts = writer.parts;
  ggml_backend_tensor_get_n(parts.tensors.data(), snapshot.data(), parts.offsets.data(), parts.sizes.data(),
                            parts.places.data(), parts.tensors.size());
  return snapshot;
}

void restore_snapshot(llama_memory_i& cache, int slot, const Snapshot& snapshot) {
  SnapshotReader reader(snapshot);
  cache.state_read(reader, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
  const TensorParts& parts = reader.parts;
  ggml_backend_tensor_set_n(parts.tensors.data(), snapshot.data(), parts.offsets.data(), parts.sizes.data(),
                            parts.places.data(), parts.tensors.size());
}

}  // namespace millrace::llama
