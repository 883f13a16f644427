#include "worker/worker.h"

#include "base/log.h"

namespace millrace::worker {

Worker::Worker(wire::Loop& loop, Options options, const wire::Key& key, std::function<void()> on_finished)
    : options_(std::move(options)),
      on_finished_(std::move(on_finished)),
      port_(loop, key, [this](wire::BatchT batch) { compute_.receive(std::move(batch)); }),
      compute_(options_),
      premises_{loop, options_, key, compute_, port_} {
  log::info("{} offers {} ({}) with {} thread(s); kernels: {}", options_.name, options_.device.name,
            options_.device.description, options_.threads, options_.device.kernels);
  if (options_.listen) port_.listen(*options_.listen);
  add_membership().start({});
}

Worker::~Worker() {
  port_.leave_groups();  // A batch may be waiting for its group.
  compute_.stop();
}

Membership& Worker::add_membership() {
  return memberships_.emplace_back(premises_, Membership::Handlers{std::bind_front(&Worker::follow, this),
                                                                   std::bind_front(&Worker::ended, this)});
}

// One that changes its model keeps its weights until it knows that they are of no use: the coordinator may
// have started again with another name for the same file.
void Worker::follow(const std::vector<std::string>& models) {
  if (draining_) return;
  std::vector<Membership*> spare;
  for (Membership& membership : memberships_) {
    if (std::ranges::count(models, membership.model()) == 0) spare.push_back(&membership);
  }
  std::ranges::stable_partition(spare, &Membership::is_active);
  auto next = spare.begin();
  for (const std::string& model : models) {
    if (std::ranges::count(memberships_, model, &Membership::model) == 0)
      (next != spare.end() ? **next++ : add_membership()).start(model);
  }
  for (; next != spare.end(); ++next) {
    if (!(*next)->model().empty()) (*next)->leave();
  }
}

void Worker::ended(const std::string& cause) {
  if (std::ranges::any_of(memberships_, &Membership::is_active)) {
    if (!cause.empty()) log::error("{}; it goes on with the other models", cause);
    return;
  }
  if (!cause.empty()) throw InputError("{}", cause);
  if (const auto on_finished = std::exchange(on_finished_, {})) on_finished();
}

void Worker::drain() {
  if (std::exchange(draining_, true)) return;
  log::info("{} is draining; a second signal stops it at once", options_.name);
  for (Membership& membership : memberships_) membership.drain();
}

}  // namespace millrace::worker
