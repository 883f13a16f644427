#pragma once

#include <ggml-backend.h>

#include <cstddef>

// llama.cpp puts a layer's cache wherever the layer's device keeps its buffers. These two devices compute
// nothing; they only say where that is.
namespace millrace::llama {

// A device whose buffers have addresses but no memory, so that other stages' caches cost nothing.
ggml_backend_dev_t absent_device();
bool is_absent(const ggml_tensor* tensor);

// Main memory that becomes resident only as it is written, in huge pages where the system has them.
ggml_backend_dev_t lazy_host_device();

void prefer_huge_pages(void* start, std::size_t bytes);

}  // namespace millrace::llama
