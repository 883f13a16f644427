#include "llama/snapshots.h"

#include <cstring>

#include "base/error.h"
#include "llama-io.h"
#include "llama/memory_kinds.h"

namespace millrace::llama {
namespace {

// Parts of tensors, which lie end to end in a snapshot.
class TensorParts {
 public:
  void add(ggml_tensor* tensor, std::size_t offset, std::size_t size) {
    if (is_absent(tensor) || size == 0) return;
    tensors_.push_back(tensor);
    offsets_.push_back(offset);
    sizes_.push_back(size);
    places_.push_back(std::exchange(bytes_, bytes_ + size));
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  void get(char* to) const {
    ggml_backend_tensor_get_n(tensors_.data(), to, offsets_.data(), sizes_.data(), places_.data(),
                              tensors_.size());
  }
  void set(const char* from) const {
    ggml_backend_tensor_set_n(tensors_.data(), from, offsets_.data(), sizes_.data(), places_.data(),
                              tensors_.size());
  }

  void copy_within_gpu(ggml_tensor* room, bool into_room) const {
    const ggml_context_ptr arena(
        ggml_init({2 * (tensors_.size() + 1) * ggml_tensor_overhead(), nullptr, true}));
    const auto bytes_of = [&](ggml_tensor* tensor, std::size_t offset, std::size_t size) {
      ggml_tensor* view = ggml_new_tensor_1d(arena.get(), GGML_TYPE_I8, static_cast<std::int64_t>(size));
      view->view_src = tensor;
      view->view_offs = offset;
      ggml_backend_view_init(view);
      return view;
    };
    std::vector<ggml_tensor*> in_cache;
    std::vector<ggml_tensor*> in_room;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      in_cache.push_back(bytes_of(tensors_[i], offsets_[i], sizes_[i]));
      in_room.push_back(bytes_of(room, places_[i], sizes_[i]));
    }
    ggml_backend_tensor_copy_n((into_room ? in_cache : in_room).data(),
                               (into_room ? in_room : in_cache).data(), tensors_.size());
  }

 private:
  std::vector<ggml_tensor*> tensors_;
  std::vector<std::size_t> offsets_;
  std::vector<std::size_t> sizes_;
  std::vector<std::size_t> places_;
  std::size_t bytes_ = 0;
};

// A snapshot begins with llama.cpp's records of the cells, and the tensors follow.
struct SnapshotWriter final : llama_io_write_i {
  void write(const void* from, std::size_t count) override {
    records.append(static_cast<const char*>(from), count);
  }
  void write_tensor(ggml_tensor* tensor, std::size_t offset, std::size_t count) override {
    parts.add(tensor, offset, count);
  }
  std::size_t n_bytes() override { return records.size() + parts.bytes(); }

  std::string records;
  TensorParts parts;
};

struct SnapshotReader final : llama_io_read_i {
  explicit SnapshotReader(std::span<const char> bytes) : left(bytes), size(bytes.size()) {}

  void read(void* to, std::size_t count) override {
    MILLRACE_CHECK(count <= left.size());
    std::memcpy(to, left.data(), count);
    left = left.subspan(count);
  }
  void read_tensor(ggml_tensor* tensor, std::size_t offset, std::size_t count) override {
    parts.add(tensor, offset, count);
  }
  std::size_t n_bytes() override { return size - left.size() + parts.bytes(); }

  std::span<const char> left;
  std::size_t size;
  TensorParts parts;
};

}  // namespace

SnapshotRooms::SnapshotRooms(ggml_backend_dev_t gpu, const GraphTraits& traits, const Settings& settings)
    : arena_(ggml_init({settings.slots * ggml_tensor_overhead(), nullptr, true})) {
  const double value_bytes = 1.0 * ggml_type_size(settings.kv_type) / ggml_blck_size(settings.kv_type);
  double bytes = 1;
  for (const Layer& layer : std::span(traits.layers).subspan(settings.layers.begin, settings.layers.size()))
    bytes += layer.per_sequence.kv_values * value_bytes + layer.per_sequence.other_bytes;
  for (int slot = 0; slot < settings.slots; ++slot)
    rooms_.push_back(ggml_new_tensor_1d(arena_.get(), GGML_TYPE_I8, static_cast<std::int64_t>(bytes)));
  buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(arena_.get(), ggml_backend_dev_buffer_type(gpu)));
  if (!buffer_)
    throw Error("{} has no room for the snapshots of {} sequences", ggml_backend_dev_name(gpu),
                settings.slots);
}

void take_snapshot(const llama_memory_i& cache, int slot, Snapshot& into, ggml_tensor* room) {
  SnapshotWriter writer;
  cache.state_write(writer, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
  into.on_gpu = room != nullptr && writer.parts.bytes() <= ggml_nbytes(room) ? room : nullptr;
  into.bytes.resize(into.on_gpu != nullptr ? writer.records.size() : writer.n_bytes());
  std::ranges::copy(writer.records, into.bytes.begin());
  into.on_gpu != nullptr ? writer.parts.copy_within_gpu(room, true)
                         : writer.parts.get(into.bytes.data() + writer.records.size());
}

void restore_snapshot(llama_memory_i& cache, int slot, const Snapshot& snapshot) {
  SnapshotReader reader(snapshot.bytes);
  cache.state_read(reader, slot, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
  MILLRACE_CHECK(reader.left.size() == (snapshot.on_gpu != nullptr ? 0 : reader.parts.bytes()));
  snapshot.on_gpu != nullptr ? reader.parts.copy_within_gpu(snapshot.on_gpu, false)
                             : reader.parts.set(reader.left.data());
}

}  // namespace millrace::llama
