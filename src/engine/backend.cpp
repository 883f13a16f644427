#include "engine/backend.h"

#include "base/error.h"
#include "base/units.h"
#include "engine/cpu/choice.h"
#include "engine/host_memory.h"

namespace millrace::engine {

Backend::Backend(std::string_view device, int threads) : name_(device), device_(device_named(device)) {
  if (threads < 1 || threads > GGML_MAX_N_THREADS) {
    throw InputError("an engine takes 1 to {} threads, not {}", GGML_MAX_N_THREADS, threads);
  }
  handle_.reset(ggml_backend_dev_init(device_, nullptr));
  if (!handle_) throw Error("cannot start device {}", name_);
  if (!is_cpu()) return;

  kernels_ = cpu::chosen_kernels();
  backend_function<ggml_backend_set_n_threads_t>(device_, "ggml_backend_set_n_threads")(handle(), threads);
  ggml_threadpool_params params = ggml_threadpool_params_default(threads);
  params.poll = 0;  // Idle threads sleep at once: the network thread and side tasks can use their cores.
  const auto start =
      backend_function<ggml_threadpool* (*)(ggml_threadpool_params*)>(device_, "ggml_threadpool_new");
  threads_.reset(start(&params),
                 backend_function<void (*)(ggml_threadpool*)>(device_, "ggml_threadpool_free"));
  backend_function<void (*)(ggml_backend_t, ggml_threadpool*)>(device_, "ggml_backend_cpu_set_threadpool")(
      handle(), threads_.get());
}

ggml_backend_buffer_ptr Backend::allocate(ggml_context* context, std::string_view purpose,
                                          ggml_backend_buffer_type_t type) const {
  std::size_t bytes = 0;
  for (ggml_tensor* t = ggml_get_first_tensor(context); t != nullptr; t = ggml_get_next_tensor(context, t)) {
    bytes += ggml_nbytes(t);
  }
  if (bytes == 0) return nullptr;
  if (type == nullptr) type = ggml_backend_dev_buffer_type(device_);
  ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors_from_buft(context, type));
  if (!buffer) throw Error("device {} has no room for {} of {}", name_, format_bytes(bytes), purpose);
  if (is_cpu()) prefer_huge_pages(ggml_get_first_tensor(context)->data, bytes);
  return buffer;
}

ggml_context_ptr make_context(std::size_t tensors) {
  return ggml_context_ptr(ggml_init({tensors * ggml_tensor_overhead(), nullptr, true}));
}

}  // namespace millrace::engine
