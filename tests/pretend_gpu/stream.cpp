#include "stream.h"

#include <ggml-cpp.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "counts.h"
#include "ggml-impl.h"
#include "hollow.h"
#include "settings.h"

namespace pretend {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kStall = std::chrono::milliseconds(100);
constexpr auto kUnusedGraphLife = std::chrono::seconds(10);  // As in ggml's CUDA back end.

// A graph as it was launched, over the addresses where its bytes really are. The host may free the original.
class Kernels {
 public:
  explicit Kernels(const ggml_cgraph& graph)
      : arena_(ggml_init({ggml_graph_overhead_custom(graph.n_nodes, false), nullptr, true})),
        graph_(ggml_new_graph_custom(arena_.get(), graph.n_nodes, false)) {
    for (const ggml_tensor* node : std::span(graph.nodes, graph.n_nodes)) {
      if (ggml_op_is_empty(node->op) || ggml_is_empty(node) || (node->flags & GGML_TENSOR_FLAG_COMPUTE) == 0)
        continue;
      ggml_tensor* kernel = copy_of(node);
      for (int i = 0; i < GGML_MAX_SRC; ++i)
        kernel->src[i] = node->src[i] != nullptr ? copy_of(node->src[i]) : nullptr;
      ggml_graph_add_node(graph_, kernel);
      seconds_ += seconds_for(*kernel);
    }
  }

  [[nodiscard]] ggml_cgraph* graph() const { return graph_; }
  [[nodiscard]] double seconds() const { return seconds_; }

  // The masks must already be on the device.
  void count(Launch& launch) const {
    std::map<const ggml_tensor*, std::uint64_t> needed;  // By mask.
    for (const ggml_tensor* node : std::span(graph_->nodes, graph_->n_nodes)) {
      if (node->op == GGML_OP_MUL_MAT) launch.tokens = std::max(launch.tokens, node->ne[1]);
      const ggml_tensor* mask = node->src[3];
      if (node->op != GGML_OP_FLASH_ATTN_EXT || mask == nullptr) continue;
      const std::span values(static_cast<const ggml_fp16_t*>(mask->data), ggml_nelements(mask));
      if (!needed.contains(mask)) needed[mask] = std::ranges::count(values, 0);
      launch.pairs += values.size();
      launch.needed_pairs += needed[mask];
      launch.widest = std::max(launch.widest, mask->ne[1]);
    }
  }

 private:
  ggml_tensor* copy_of(const ggml_tensor* tensor) {
    const auto [entry, is_new] = copies_.try_emplace(tensor, *tensor);
    ggml_tensor& copy = entry->second;
    if (!is_new) return &copy;
    copy.data = ggml_is_empty(tensor) ? nullptr : bytes_of(tensor);
    copy.buffer = nullptr;
    copy.view_src = nullptr;
    copy.extra = nullptr;
    std::ranges::fill(copy.src, nullptr);
    return &copy;
  }

  ggml_context_ptr arena_;
  ggml_cgraph* graph_;
  std::unordered_map<const ggml_tensor*, ggml_tensor> copies_;
  double seconds_ = 0;
};

// All that CUDA's back end compares to tell whether a graph is the one that it ran before.
std::string fingerprint_of(const ggml_cgraph& graph) {
  std::string bytes;
  const auto add = [&](const auto& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  for (const ggml_tensor* node : std::span(graph.nodes, graph.n_nodes)) {
    add(*node);
    for (const ggml_tensor* source : node->src) {
      if (source == nullptr) continue;
      add(source->data);
      add(source->ne);
      add(source->nb);
    }
  }
  return bytes;
}

class Stream {
 public:
  explicit Stream(const Memory& memory)
      : memory_(memory), cpu_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)) {
    void* const set_threads =
        ggml_backend_reg_get_proc_address(cpu_->device->reg, "ggml_backend_set_n_threads");
    reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(cpu_.get(), 1);
  }

  [[nodiscard]] const char* name() const { return memory_.name.c_str(); }
  [[nodiscard]] std::uint64_t queued() const { return done_ + queue_.size(); }
  void add(std::function<void()> work) { queue_.push_back(std::move(work)); }

  void finish(std::uint64_t count) {
    const DeviceWork work;
    for (; done_ < count; ++done_) {
      queue_.front()();
      queue_.pop_front();
    }
  }

  void launch(const ggml_cgraph& graph) {
    const DeviceWork work;
    Launch launch{.held_bytes = memory_.held_bytes};
    const std::shared_ptr<const Kernels> kernels =
        settings().follows_cuda ? recall(graph, launch) : std::make_shared<Kernels>(graph);
    if (!settings().log.empty()) kernels->count(launch);
    log_launch(launch);

    static std::atomic<int> launches;
    busy_until_ = std::max(busy_until_, Clock::now());
    if (++launches == settings().stall) busy_until_ += kStall;
    if (settings().hollow)
      busy_until_ +=
          std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(kernels->seconds()));
    add([this, kernels, end = busy_until_] {
      if (!settings().hollow) ggml_backend_graph_compute(cpu_.get(), kernels->graph());
      std::this_thread::sleep_until(end);
    });
  }

 private:
  struct Known {
    std::uint64_t uid = 0;
    std::string fingerprint;
    std::shared_ptr<const Kernels> kernels;
    bool is_captured = false;
    Clock::time_point used;
  };

  // CUDA knows a graph by its first node. It captures one that comes twice unchanged, and from then on
  // replays what it captured.
  std::shared_ptr<const Kernels> recall(const ggml_cgraph& graph, Launch& launch) {
    const Clock::time_point now = Clock::now();
    const bool was_idle = now - std::exchange(used_, now) > kUnusedGraphLife;
    for (auto& [first_node, known] : known_) known.used = was_idle ? now : known.used;
    std::erase_if(known_, [&](const auto& entry) { return now - entry.second.used > kUnusedGraphLife; });

    Known& known = known_[graph.nodes[0]];
    known.used = now;
    if (graph.uid == 0 || graph.uid != std::exchange(known.uid, graph.uid)) {
      std::string fingerprint = fingerprint_of(graph);
      if (fingerprint != known.fingerprint) {
        known = {graph.uid, std::move(fingerprint), std::make_shared<Kernels>(graph), false, now};
        return known.kernels;
      }
    }
    launch.how = std::exchange(known.is_captured, true) ? "replay" : "capture";
    return known.kernels;
  }

  const Memory& memory_;
  ggml_backend_ptr cpu_;
  std::deque<std::function<void()>> queue_;
  std::uint64_t done_ = 0;
  std::map<const ggml_tensor*, Known> known_;
  Clock::time_point used_;
  Clock::time_point busy_until_;
};

Stream& stream_of(ggml_backend_t backend) { return *static_cast<Stream*>(backend->context); }

// A copy that waits in a queue cannot refer to the host's description of its tensor.
struct Snapshot {
  explicit Snapshot(const ggml_tensor* of) : tensor(*of) {
    if (of->view_src != nullptr) tensor.buffer = std::exchange(tensor.view_src, nullptr)->buffer;
    if (of->src[0] != nullptr) tensor.src[0] = &(source = *of->src[0]);
  }

  ggml_tensor tensor;
  ggml_tensor source{};
};

}  // namespace

ggml_backend_t new_stream(ggml_backend_dev_t device, const Memory& memory) {
  ggml_backend_i calls{};
  calls.get_name = [](auto self) { return stream_of(self).name(); };
  calls.synchronize = [](auto self) { stream_of(self).finish(stream_of(self).queued()); };
  calls.free = [](auto self) {
    delete &stream_of(self);
    delete self;
  };
  calls.set_tensor_async = [](auto self, auto tensor, auto from, auto offset, auto count) {
    stream_of(self).add(
        [=, to = std::make_shared<Snapshot>(tensor)] { copy_to_device(&to->tensor, from, offset, count); });
  };
  calls.get_tensor_async = [](auto self, auto tensor, auto to, auto offset, auto count) {
    stream_of(self).add([=, from = std::make_shared<Snapshot>(tensor)] {
      copy_to_host(&from->tensor, to, offset, count);
      if (std::string_view(from->tensor.name).starts_with("cache_")) counts().saved_bytes += count;
    });
  };
  calls.graph_optimize = [](auto, auto, auto) { ++counts().builds; };
  calls.graph_compute = [](auto self, auto graph) {
    if (graph->n_nodes > 0) stream_of(self).launch(*graph);
    return GGML_STATUS_SUCCESS;
  };
  calls.event_record = [](auto self, auto event) {
    *static_cast<std::function<void()>*>(event->context) = [self, count = stream_of(self).queued()] {
      stream_of(self).finish(count);
    };
  };
  calls.event_wait = [](auto, auto event) { await(event); };
  static ggml_guid guid = {'p', 'r', 'e', 't', 'e', 'n', 'd'};
  return new ggml_backend{&guid, calls, device, new Stream(memory)};
}

void await(ggml_backend_event_t event) {
  if (const auto& finish = *static_cast<std::function<void()>*>(event->context)) finish();
}

}  // namespace pretend
