#pragma once

#include <atomic>
#include <string>

#include "ggml-backend-impl.h"

namespace pretend {

// One device's memory. Its addresses fault if the host touches them, and the bytes lie elsewhere.
struct Memory {
  Memory(ggml_backend_dev_t device, std::string device_name);

  std::string name;
  ggml_backend_buffer_type type{};
  std::atomic<std::size_t> held_bytes;
};

// Pinned main memory, as `device` offers it.
ggml_backend_buffer_type_t pinned_type(ggml_backend_dev_t device);

// Where a tensor's bytes really are. It aborts if they are not on a device.
char* bytes_of(const ggml_tensor* tensor);

// Each counts its bytes.
void copy_to_device(ggml_tensor* to, const void* from, std::size_t offset, std::size_t count);
void copy_to_host(const ggml_tensor* from, void* to, std::size_t offset, std::size_t count);

}  // namespace pretend
