// A pretend GPU, as one of ggml's back ends. It computes with ggml's CPU kernels.
#include <deque>
#include <functional>

#include "settings.h"
#include "stream.h"

namespace pretend {
namespace {

constexpr std::size_t kDriverBytes = 500'000'000;  // What a process's context takes of an H100.
constexpr int kLeastOffloadedTokens = 32;

bool supports(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  if (node->op >= GGML_OP_MAP_CUSTOM1 && node->op <= GGML_OP_CUSTOM) return false;
  if (node->op == GGML_OP_FLASH_ATTN_EXT && node->src[5] != nullptr) return settings().follows_cuda;
  return ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node);
}

// Whether a node is worth the copy of a weight that lies in main memory.
bool is_worth_offloading(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  if (node->op == GGML_OP_GET_ROWS) return false;
  const bool tokens_are_third = node->op == GGML_OP_MUL_MAT_ID || node->op == GGML_OP_ROPE;
  return (tokens_are_third ? node->ne[2] : ggml_nrows(node)) >= kLeastOffloadedTokens;
}

struct Device {
  Device(ggml_backend_reg_t registry, int index) : memory(&device, "Pretend" + std::to_string(index)) {
    memory.held_bytes = std::min(kDriverBytes, settings().bytes / 64);
    device.reg = registry;
    device.context = this;
    ggml_backend_device_i& calls = device.iface;
    calls.get_name = [](auto self) { return of(self).memory.name.c_str(); };
    calls.get_description = [](auto) { return settings().hollow ? "a hollow pretend GPU" : "a pretend GPU"; };
    calls.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    calls.get_memory = [](auto self, std::size_t* free, std::size_t* total) {
      *total = settings().bytes;
      *free = *total - of(self).memory.held_bytes;
    };
    calls.get_props = [](auto self, ggml_backend_dev_props* all) {
      *all = {.name = ggml_backend_dev_name(self),
              .description = ggml_backend_dev_description(self),
              .type = GGML_BACKEND_DEVICE_TYPE_GPU,
              .caps = {.async = true, .host_buffer = true, .events = true}};
      ggml_backend_dev_memory(self, &all->memory_free, &all->memory_total);
    };
    calls.init_backend = [](auto self, auto) { return new_stream(self, of(self).memory); };
    calls.get_buffer_type = [](auto self) { return &of(self).memory.type; };
    calls.get_host_buffer_type = pinned_type;
    calls.supports_op = supports;
    calls.supports_buft = [](auto self, auto type) { return type == &of(self).memory.type; };
    calls.offload_op = is_worth_offloading;
    calls.event_new = [](auto self) { return new ggml_backend_event{self, new std::function<void()>}; };
    calls.event_synchronize = [](auto, auto event) { await(event); };
    calls.event_free = [](auto, auto event) {
      delete static_cast<std::function<void()>*>(event->context);
      delete event;
    };
  }

  static Device& of(ggml_backend_dev_t device) { return *static_cast<Device*>(device->context); }

  ggml_backend_device device{};
  Memory memory;
};

struct Registry {
  Registry() {
    registry.api_version = GGML_BACKEND_API_VERSION;
    registry.context = this;
    registry.iface.get_name = [](auto) { return "Pretend"; };
    registry.iface.get_device_count = [](auto) -> std::size_t { return settings().count; };
    registry.iface.get_device = [](auto self, std::size_t index) {
      return &static_cast<Registry*>(self->context)->devices[index].device;
    };
    for (int index = 0; index < settings().count; ++index) devices.emplace_back(&registry, index);
  }

  ggml_backend_reg registry{};
  std::deque<Device> devices;
};

}  // namespace
}  // namespace pretend

extern "C" __attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init() {
  static auto* const all = new pretend::Registry;  // ggml may still use it while the program ends.
  return &all->registry;
}
