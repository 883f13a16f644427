#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "counts.h"
#include "ggml-impl.h"
#include "hollow.h"
#include "settings.h"

namespace pretend {
namespace {

constexpr std::size_t kAlignment = 128;
constexpr std::size_t kLargestPage = 1 << 16;
constexpr std::size_t kLargestVulkanBuffer = 1 << 30;

// A buffer is mapped with twice its size. Its addresses are in the first half, and its bytes in the second.
std::size_t half_for(std::size_t bytes) { return GGML_PAD(bytes + 1, kLargestPage); }

char* map_nothing(std::size_t bytes, int protection) {
  void* start = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  GGML_ASSERT(start != MAP_FAILED);
  return static_cast<char*>(start);
}

Memory& memory_of(ggml_backend_buffer_type_t type) { return *static_cast<Memory*>(type->context); }

ggml_backend_buffer_t buffer_of(const ggml_tensor* tensor) {
  return (tensor->view_src != nullptr ? tensor->view_src : tensor)->buffer;
}

// A hollow device keeps only a graph's inputs, so that it can read the masks.
bool keeps_bytes(ggml_backend_buffer_t buffer) {
  return !settings().hollow || buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

void free_on_device(ggml_backend_buffer_t buffer) {
  munmap(buffer->context, 2 * half_for(buffer->size));
  memory_of(buffer->buft).held_bytes -= buffer->size;
}

bool is_on_device(const ggml_tensor* tensor) {
  return buffer_of(tensor) != nullptr && buffer_of(tensor)->iface.free_buffer == free_on_device;
}

bool copy_within_devices(const ggml_tensor* const* from, ggml_tensor* const* to, std::size_t count) {
  if (!std::all_of(from, from + count, is_on_device)) return false;
  const DeviceWork work;
  ++counts().blocking_copies;
  for (std::size_t i = 0; i < count; ++i) {
    if (keeps_bytes(buffer_of(to[i]))) std::memcpy(bytes_of(to[i]), bytes_of(from[i]), ggml_nbytes(from[i]));
  }
  return true;
}

// As on a real device, these do not wait for what a stream has yet to compute.
ggml_backend_buffer_i blocking_calls() {
  ggml_backend_buffer_i calls{};
  calls.free_buffer = free_on_device;
  calls.get_base = [](auto buffer) { return buffer->context; };
  calls.memset_tensor = [](auto buffer, auto tensor, auto value, auto offset, auto count) {
    if (keeps_bytes(buffer)) std::memset(bytes_of(tensor) + offset, value, count);
  };
  calls.clear = [](auto buffer, auto value) {
    char* bytes = static_cast<char*>(buffer->context) + half_for(buffer->size);
    madvise(bytes, half_for(buffer->size), MADV_DONTNEED);
    if (value != 0) std::memset(bytes, value, buffer->size);
  };
  calls.set_tensor = [](auto, auto tensor, auto from, auto offset, auto count) {
    ++counts().blocking_copies;
    copy_to_device(tensor, from, offset, count);
  };
  calls.get_tensor = [](auto, auto tensor, auto to, auto offset, auto count) {
    ++counts().blocking_copies;
    copy_to_host(tensor, to, offset, count);
  };
  calls.set_tensor_n = [](auto, auto tensors, auto from, auto offsets, auto sizes, std::size_t count) {
    ++counts().blocking_copies;
    for (std::size_t i = 0; i < count; ++i) copy_to_device(tensors[i], from[i], offsets[i], sizes[i]);
  };
  calls.get_tensor_n = [](auto, auto tensors, auto to, auto offsets, auto sizes, std::size_t count) {
    ++counts().blocking_copies;
    for (std::size_t i = 0; i < count; ++i) copy_to_host(tensors[i], to[i], offsets[i], sizes[i]);
  };
  calls.cpy_tensor = [](auto, auto from, auto to) { return copy_within_devices(&from, &to, 1); };
  calls.cpy_tensor_n = [](auto, auto from, auto to, auto count) {
    return copy_within_devices(from, to, count);
  };
  return calls;
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, std::size_t bytes) {
  Memory& memory = memory_of(type);
  if (memory.held_bytes + bytes > settings().bytes) {
    GGML_LOG_ERROR("%s has no room for %zu more bytes\n", memory.name.c_str(), bytes);
    return nullptr;
  }
  memory.held_bytes += bytes;
  ++counts().allocations;
  char* start = map_nothing(2 * half_for(bytes), PROT_NONE);
  mprotect(start + half_for(bytes), half_for(bytes), PROT_READ | PROT_WRITE);
  return ggml_backend_buffer_init(type, blocking_calls(), start, bytes);
}

// CUDA's attention reads a quantized cache as it is only for one or two queries, and never through a list of
// rows. Otherwise it converts all of the keys and values that it is given, into memory behind its result.
std::size_t bytes_with_scratch(ggml_backend_buffer_type_t /*type*/, const ggml_tensor* tensor) {
  std::size_t bytes = ggml_nbytes(tensor);
  if (!settings().follows_cuda || tensor->op != GGML_OP_FLASH_ATTN_EXT) return bytes;
  if (tensor->src[5] == nullptr && tensor->src[0]->ne[1] <= 2) return bytes;
  for (const ggml_tensor* cache : {tensor->src[1], tensor->src[2]}) {
    if (cache->type != GGML_TYPE_F16) bytes = GGML_PAD(bytes, kAlignment) + 2 * ggml_nelements(cache);
  }
  return bytes;
}

ggml_backend_buffer_t allocate_pinned(ggml_backend_buffer_type_t type, std::size_t bytes) {
  ++counts().allocations;
  ggml_backend_buffer_t buffer =
      ggml_backend_cpu_buffer_from_ptr(map_nothing(half_for(bytes), PROT_READ | PROT_WRITE), bytes);
  buffer->buft = type;
  buffer->iface.free_buffer = [](auto self) { munmap(self->context, half_for(self->size)); };
  return buffer;
}

}  // namespace

Memory::Memory(ggml_backend_dev_t device, std::string device_name) : name(std::move(device_name)) {
  type.device = device;
  type.context = this;
  type.iface.get_name = [](auto self) { return memory_of(self).name.c_str(); };
  type.iface.alloc_buffer = allocate;
  type.iface.get_alignment = [](auto) { return kAlignment; };
  type.iface.get_alloc_size = bytes_with_scratch;
  if (!settings().follows_cuda) type.iface.get_max_size = [](auto) { return kLargestVulkanBuffer; };
}

ggml_backend_buffer_type_t pinned_type(ggml_backend_dev_t device) {
  static ggml_backend_buffer_type type = [device] {
    ggml_backend_buffer_type pinned{.device = device};
    pinned.iface.get_name = [](auto) { return "Pretend_Host"; };
    pinned.iface.alloc_buffer = allocate_pinned;
    pinned.iface.get_alignment = [](auto) { return kAlignment; };
    pinned.iface.is_host = [](auto) { return true; };
    return pinned;
  }();
  return &type;
}

char* bytes_of(const ggml_tensor* tensor) {
  if (!is_on_device(tensor)) GGML_ABORT("the device was given %s, which is not in its memory", tensor->name);
  return static_cast<char*>(tensor->data) + half_for(buffer_of(tensor)->size);
}

void copy_to_device(ggml_tensor* to, const void* from, std::size_t offset, std::size_t count) {
  const DeviceWork work;
  counts().bytes_to_device += count;
  if (keeps_bytes(buffer_of(to))) std::memcpy(bytes_of(to) + offset, from, count);
}

void copy_to_host(const ggml_tensor* from, void* to, std::size_t offset, std::size_t count) {
  const DeviceWork work;
  counts().bytes_to_host += count;
  if (settings().hollow) return make_up(*from, to, count);
  std::memcpy(to, bytes_of(from) + offset, count);
}

}  // namespace pretend
