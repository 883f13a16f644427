#include "llama/tensor_parts.h"

#include <utility>

#include "llama/memory_kinds.h"

namespace millrace::llama {

void TensorParts::add(ggml_tensor* tensor, std::size_t offset, std::size_t size) {
  if (is_absent(tensor) || size == 0) return;
  tensors_.push_back(tensor);
  offsets_.push_back(offset);
  sizes_.push_back(size);
  places_.push_back(std::exchange(bytes_, bytes_ + size));
}

void TensorParts::get(char* to) const {
  ggml_backend_tensor_get_n(tensors_.data(), to, offsets_.data(), sizes_.data(), places_.data(),
                            tensors_.size());
}

void TensorParts::get_later(ggml_backend_t gpu, char* to) const {
  for (std::size_t i = 0; i < tensors_.size(); ++i)
    ggml_backend_tensor_get_async(gpu, tensors_[i], to + places_[i], offsets_[i], sizes_[i]);
}

void TensorParts::set(const char* from) const {
  ggml_backend_tensor_set_n(tensors_.data(), from, offsets_.data(), sizes_.data(), places_.data(),
                            tensors_.size());
}

void TensorParts::copy_within_gpu(ggml_tensor* room, bool into_room) const {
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
  ggml_backend_tensor_copy_n((into_room ? in_cache : in_room).data(), (into_room ? in_room : in_cache).data(),
                             tensors_.size());
}

}  // namespace millrace::llama
