#pragma once

#include <ggml-cpp.h>

#include <memory>
#include <string>
#include <string_view>

#include "engine/cpu/kernels.h"

namespace millrace::engine {

// Throws InputError, naming those there are, if there is no such device.
ggml_backend_dev_t device_named(std::string_view name);

// One of ggml's optional functions, or null. Looking them up lets backends be loaded at run time.
template <typename Function>
Function backend_function(ggml_backend_dev_t device, const char* name) {
  return reinterpret_cast<Function>(
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name));
}

// A device that is ready to compute.
class Backend {
 public:
  Backend(std::string_view device, int threads);

  [[nodiscard]] ggml_backend_t handle() const { return handle_.get(); }
  [[nodiscard]] ggml_backend_dev_t device() const { return device_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_cpu() const { return ggml_backend_dev_type(device_) == GGML_BACKEND_DEVICE_TYPE_CPU; }
  // Null if everything is left to ggml's operators.
  [[nodiscard]] const cpu::Kernels* kernels() const { return kernels_; }

  // Places every tensor of `context` in one buffer; null if it has none. Throws Error if memory is short.
  [[nodiscard]] ggml_backend_buffer_ptr allocate(ggml_context* context, std::string_view purpose,
                                                 ggml_backend_buffer_type_t type = nullptr) const;

 private:
  std::string name_;
  ggml_backend_dev_t device_;
  const cpu::Kernels* kernels_ = nullptr;
  std::shared_ptr<ggml_threadpool> threads_;
  ggml_backend_ptr handle_;
};

// Room for the descriptions of `tensors` tensors, without their data.
ggml_context_ptr make_context(std::size_t tensors);

}  // namespace millrace::engine
