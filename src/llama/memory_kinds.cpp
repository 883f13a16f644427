#include "llama/memory_kinds.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "ggml-backend-impl.h"

namespace millrace::llama {
namespace {

constexpr std::size_t kAlignment = 64;

struct StorageDevice {
  ggml_backend_device device{};
  ggml_backend_buffer_type type{};

  StorageDevice(const char* name, decltype(ggml_backend_buffer_type_i::alloc_buffer) allocate, bool host) {
    device.context = this;
    type.device = &device;
    type.context = const_cast<char*>(name);
    type.iface.get_name = [](ggml_backend_buffer_type_t self) {
      return static_cast<const char*>(self->context);
    };
    type.iface.get_alignment = [](auto) { return kAlignment; };
    type.iface.alloc_buffer = allocate;
    if (host) type.iface.is_host = [](auto) { return true; };
    device.iface.get_buffer_type = [](ggml_backend_dev_t self) {
      return &static_cast<StorageDevice*>(self->context)->type;
    };
    device.iface.get_name = device.iface.get_description = [](ggml_backend_dev_t self) {
      return ggml_backend_buft_name(ggml_backend_dev_buffer_type(self));
    };
    device.iface.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    device.iface.get_memory = [](auto, std::size_t* free, std::size_t* total) { *free = *total = 1; };
    device.iface.get_props = [](auto, auto) {};
    device.iface.supports_op = [](auto, auto) { return true; };
    device.iface.supports_buft = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t other) {
      return other->device == self;
    };
  }
};

ggml_backend_buffer_t allocate_nothing(ggml_backend_buffer_type_t type, std::size_t bytes) {
  ggml_backend_buffer_i calls{};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): any use of this address faults.
  calls.get_base = [](auto) { return reinterpret_cast<void*>(std::uintptr_t{1} << 62); };
  calls.memset_tensor = [](auto, auto, auto, auto, auto) {};
  calls.set_tensor = [](auto, auto, auto, auto, auto) {};
  calls.get_tensor = [](auto, auto, void* to, auto, std::size_t count) { std::memset(to, 0, count); };
  calls.cpy_tensor = [](auto, auto, auto) { return true; };
  calls.clear = [](auto, auto) {};
  return ggml_backend_buffer_init(type, calls, nullptr, bytes);
}

void* map_zeros(void* where, std::size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (where != nullptr ? MAP_FIXED : 0);
  void* start = mmap(where, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  prefer_huge_pages(start, bytes);
  return start;
}

ggml_backend_buffer_t allocate_lazily(ggml_backend_buffer_type_t type, std::size_t bytes) {
  void* start = map_zeros(nullptr, bytes);
  if (start == nullptr) return nullptr;
  ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(start, bytes);
  buffer->buft = type;
  buffer->iface.free_buffer = [](ggml_backend_buffer_t self) { munmap(self->context, self->size); };
  buffer->iface.clear = [](ggml_backend_buffer_t self, std::uint8_t value) {
    if (value != 0 || map_zeros(self->context, self->size) == nullptr)
      std::memset(self->context, value, self->size);
  };
  return buffer;
}

}  // namespace

ggml_backend_dev_t absent_device() {
  static StorageDevice storage("absent", allocate_nothing, false);
  return &storage.device;
}

bool is_absent(const ggml_tensor* tensor) {
  const ggml_backend_buffer* buffer = (tensor->view_src ? tensor->view_src : tensor)->buffer;
  return buffer != nullptr && buffer->buft->device == absent_device();
}

ggml_backend_dev_t lazy_host_device() {
  static StorageDevice storage("main memory", allocate_lazily, true);
  return &storage.device;
}

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (std::align(page, page, start, bytes) != nullptr) madvise(start, bytes / page * page, MADV_HUGEPAGE);
#endif
}

}  // namespace millrace::llama
