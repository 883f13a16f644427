#include "llama/snapshots.h"

#include <cstring>

#include "base/error.h"
#include "llama-io.h"
#include "llama/tensor_parts.h"

namespace millrace::llama {
namespace {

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

double cache_bytes(const GraphTraits& traits, const Settings& settings, CacheSize Layer::* kind) {
  const double value_bytes = 1.0 * ggml_type_size(settings.kv_type) / ggml_blck_size(settings.kv_type);
  double bytes = 0;
  for (const Layer& layer : std::span(traits.layers).subspan(settings.layers.begin, settings.layers.size()))
    bytes += (layer.*kind).kv_values * value_bytes + (layer.*kind).other_bytes;
  return bytes;
}

SnapshotRooms::SnapshotRooms(ggml_backend_dev_t gpu, const GraphTraits& traits, const Settings& settings)
    : arena_(ggml_init({settings.slots * ggml_tensor_overhead(), nullptr, true})) {
  const double bytes = 1 + cache_bytes(traits, settings, &Layer::per_sequence);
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
