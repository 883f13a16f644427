#pragma once

#include <ggml-cpp.h>

#include <vector>

namespace millrace::llama {

// Parts of tensors, which are copied together to or from one buffer, where they lie end to end.
class TensorParts {
 public:
  // A tensor of another stage is left out.
  void add(ggml_tensor* tensor, std::size_t offset, std::size_t size);
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  void get(char* to) const;
  // Queues the copies behind the work that `gpu` has been given. `to` must be pinned memory.
  void get_later(ggml_backend_t gpu, char* to) const;
  void set(const char* from) const;
  void copy_within_gpu(ggml_tensor* room, bool into_room) const;

 private:
  std::vector<ggml_tensor*> tensors_;
  std::vector<std::size_t> offsets_;
  std::vector<std::size_t> sizes_;
  std::vector<std::size_t> places_;
  std::size_t bytes_ = 0;
};

}  // namespace millrace::llama
