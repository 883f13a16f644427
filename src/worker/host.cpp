#include "worker/host.h"

#include <future>

#include "base/log.h"
#include "base/system.h"
#include "store/folder.h"
#include "wire/client.h"
#include "worker/model_loaders.h"

namespace millrace::worker {
namespace {

constexpr auto kHandOverWait = std::chrono::microseconds(300);

}  // namespace

Host::Host(wire::Loop& loop, Options options, const wire::Key& key, Handlers handlers)
    : loop_(loop),
      options_(std::move(options)),
      key_(key),
      on_hung_(std::move(handlers.on_hung)),
      compute_(options_, std::bind_front(&Host::hand_over, this)),
      port_(loop, key, std::bind_front(&Worker::accept, &worker_),
            std::bind_front(&ComputeThread::take_turn, &compute_)),
      worker_(*this, std::move(handlers.on_end)) {
  // Writing conversations to the disk must not interrupt a batch.
  executor_.offload(kFirstStoreLane, []() -> wire::Task {
    wire::wake_patiently();
    return [] {};
  });
  log::info("{} offers {} ({}) with {} thread(s); kernels: {}", options_.name, options_.device.name,
            options_.device.description, options_.threads, options_.device.kernels);
  if (options_.listen) port_.listen(*options_.listen);
  tick();
}

Host::~Host() {
  worker_.cancel_all();
  compute_.stop();
  executor_.stop();
}

void Host::tick() {
  if (compute_.has_hung()) on_hung_();
  worker_.tick();
  ticker_.after(wire::kTickS, [this] { tick(); });
}

wire::Address Host::resolve(const std::string& address) const {
  if (address.empty()) return options_.coordinator;
  return wire::Address::parse(address, "a peer's address").seen_with(options_.coordinator);
}

std::unique_ptr<wire::Connection> Host::connect(const std::string& address,
                                                wire::Connection::Handlers handlers) {
  return std::make_unique<wire::Channel>(loop_, key_, resolve(address), std::move(handlers));
}

wire::JoinT Host::introduce(const wire::Connection& control) {
  const wire::Address local = dynamic_cast<const wire::Channel&>(control).local_address();
  if (!options_.listen && (!port_.address() || port_.address()->host != local.host))
    port_.listen({local.host, 0});
  wire::Address address = options_.advertise.value_or(*port_.address());
  if (address.is_wildcard() && !local.is_loopback()) address.host = local.host;
  if (address.port == 0) address.port = port_.address()->port;
  const engine::Device& device = options_.device;
  wire::JoinT join;
  join.name = options_.name;
  join.name_is_chosen = options_.name_is_chosen;
  join.host = host_name();
  join.peer_address = address.text();
  join.device = device.name;
  join.kernels = device.kernels;
  join.threads = options_.threads;
  join.memory_bytes = memory_on_offer(options_);
  join.memory_is_chosen = options_.memory_bytes.has_value();
  join.max_layers = options_.max_layers;
  join.harvests = options_.harvest;
  join.only_drafts = options_.only_drafts;
  join.timed = !options_.timed_profile.empty();
  join.unified = device.unified;
  join.host_memory_bytes = host_memory_on_offer(options_);
  join.host_memory_is_chosen = options_.host_memory_bytes.has_value();
  join.working_bytes = options_.memory_bytes ? 0 : device.working_bytes * device.handles.size();
  join.gpus = device.gpu ? static_cast<int>(device.handles.size()) : 0;
  return join;
}

store::Settings Host::open_store() try {
  if (options_.kv_disk_bytes == 0 || options_.only_drafts || !options_.timed_profile.empty()) return {};
  return {.disk = std::make_shared<store::Folder>(),
          .disk_name = std::format("{}:{}", host_name(), conversations_directory().string()),
          .key = key_,
          .limit_bytes = options_.kv_disk_bytes,
          .max_age_s = options_.kv_max_age_s};
} catch (const Error& error) {
  log::warning("this worker stores no conversations: {}", error.what());
  return {};
}

std::shared_ptr<const ModelLoader> Host::measure(const wire::ModelT& model) {
  return measure_model(model, options_, key_, measurer_);
}

wire::ProbedT Host::probe(const wire::ProbeT& probe, const Cancelled& cancelled) {
  wire::Client client(key_, resolve(probe.address), &cancelled);
  const wire::LinkSpeed speed = wire::measure_link(client, probe.is_brief);
  return {.latency_s = speed.latency_s, .bytes_per_s = speed.bytes_per_s};
}

void Host::describe_side_tasks(wire::StatusT& status) const {
  const harvest::StageActivity activity = compute_.activity();
  status.harvested_s = activity.harvested_s;
  for (const auto& task : activity.tasks) {
    status.side_tasks.push_back(std::make_unique<wire::SideTaskT>(
        wire::SideTaskT{.name = task.name, .state = task.state, .steps = task.steps}));
  }
}

// Passes a frame from the compute thread to the loop. If the two share a core, the kernel may run the next
// batch or a side task for milliseconds before the loop sends the frame, while the next stage idles. So on a
// CPU the compute thread waits briefly for the frame to leave.
void Host::hand_over(StageId to, wire::Frame frame) {
  const auto sent = std::make_shared<std::promise<void>>();
  const std::future<void> has_left = sent->get_future();
  loop_.post([this, to, sent, frame = std::move(frame)]() mutable {
    worker_.send(to, std::move(frame));
    sent->set_value();
  });
  if (!options_.device.gpu && options_.timed_profile.empty()) has_left.wait_for(kHandOverWait);
}

}  // namespace millrace::worker
