#include "coordinator/stores.h"

#include "base/error.h"

namespace millrace::coordinator {
namespace {

using schedule::Holding;

constexpr double kCopyingShare = 0.2;  // The share of a link that copies take when nothing waits for them.

}  // namespace

void Stores::take_report(Worker& worker, const wire::StoredT& report) {
  worker.stored_bytes = report.used_bytes;
  worker.store_limit_bytes = report.limit_bytes;
  std::map<ModelId, std::vector<SegmentName>> saved;
  for (const wire::StoreChange& change : report.changes) {
    const SegmentName name = wire::name_in(change.name());
    const LayerRange layers{change.begin_layer(), change.end_layer()};
    if (layers.empty()) throw Error("it reported a segment without layers");
    change.is_held() ? catalog_.add(name, {worker.id, layers}) : catalog_.remove(name, worker.id, layers);
    if (cluster_.stages.contains(change.stage()))
      saved[cluster_.stages.at(change.stage()).model].push_back(name);
  }
  for (const auto& [model, names] : saved) spread(model, names);
}

void Stores::follow(const Worker& worker) {
  worker.state == WorkerState::kGone ? catalog_.forget(worker.id)
                                     : catalog_.set_absent(worker.id, worker.is_absent());
}

// 0 if the link is broken, or has yet to be measured.
double Stores::speed(WorkerId from, WorkerId to) const {
  const LinkTable& links = cluster_.links;
  const auto is_known = [&](WorkerId id) { return links.has(id) && links.measurements().contains({id, 0}); };
  return is_known(from) && is_known(to) ? links.between(from, to).bytes_per_s : 0;
}

std::unique_ptr<wire::WantedT> Stores::directions(const Segment& segment, LayerRange layers,
                                                  WorkerId asker) const {
  auto wanted = std::make_unique<wire::WantedT>();
  wanted->segment = std::make_unique<wire::SegmentSpan>(wire::message_for(segment));
  wanted->begin_layer = layers.begin;
  wanted->end_layer = layers.end;
  std::multimap<double, const Holding*, std::greater<>> by_speed;
  for (const Holding& holding : catalog_.holdings(segment.name)) {
    if (holding.holder != asker && catalog_.can_supply(holding) && holding.layers.begin < layers.end &&
        holding.layers.end > layers.begin)
      by_speed.emplace(speed(asker, holding.holder), &holding);
  }
  for (const auto& [speed, holding] : by_speed) {
    wanted->sources.push_back(std::make_unique<wire::SourceT>(
        wire::SourceT{.begin_layer = holding->layers.begin,
                      .end_layer = holding->layers.end,
                      .address = cluster_.workers.at(holding->holder).join.peer_address}));
  }
  return wanted;
}

void Stores::keep(ModelId model, std::span<const SegmentName> names) {
  std::map<WorkerId, wire::KeepT> messages;
  for (const SegmentName name : names) {
    for (const Holding& holding : catalog_.holdings(name))
      messages[holding.holder].names.push_back(wire::message_for(name));
  }
  for (auto& [holder, message] : messages) cluster_.workers.at(holder).send(std::move(message));
  spread(model, names);
}

std::vector<const StageSpec*> Stores::coming_stages(ModelId model) const {
  std::vector<const StageSpec*> stages;
  if (!target_.models.contains(model)) return stages;
  for (const StageSpec& wanted : target_.models.at(model).stages) {
    const Stage* stage = cluster_.live_stage(wanted.id);
    if (stage != nullptr && stage->state != StageState::kServing && !cluster_.is_away(*stage) &&
        cluster_.workers.at(stage->leader()).has_store())
      stages.push_back(stage);
  }
  return stages;
}

bool Stores::is_preparing(ModelId model) const {
  return std::ranges::any_of(coming_stages(model),
                             [&](const StageSpec* stage) { return catalog_.awaits_copies(stage->leader()); });
}

// The worker that keeps a copy of what `first` saves: one on another machine if possible, over the fastest
// link. Null if no other disk can be reached.
const Worker* Stores::second_home(const Worker& first) const {
  const Worker* best = nullptr;
  const auto merit = [&](const Worker& worker) {
    return std::pair(worker.join.host != first.join.host, speed(worker.id, first.id));
  };
  for (const auto& [id, worker] : cluster_.workers) {
    if (worker.state != WorkerState::kActive || !worker.has_store() ||
        worker.join.store_disk == first.join.store_disk || speed(id, first.id) == 0)
      continue;
    if (best == nullptr || merit(worker) > merit(*best)) best = &worker;
  }
  return best;
}

void Stores::spread(ModelId model, std::span<const SegmentName> names) {
  const std::vector<const StageSpec*> coming = coming_stages(model);
  std::map<WorkerId, const Worker*> second_homes;
  for (const SegmentName name : names) {
    std::vector<Holding> supplies;
    std::ranges::copy_if(catalog_.holdings(name), std::back_inserter(supplies),
                         std::bind_front(&schedule::Catalog::can_supply, &catalog_));
    for (const Holding& supply : supplies) {
      for (const StageSpec* stage : coming) {
        const LayerRange both{std::max(supply.layers.begin, stage->layers.begin),
                              std::min(supply.layers.end, stage->layers.end)};
        const auto is_there = [&](const Holding& holding) { return holding.holder == stage->leader(); };
        for (const LayerRange gap : catalog_.gaps(name, both, is_there))
          order_copy(name, gap, stage->leader(), true);
      }
    }
    for (const Holding& supply : supplies) {
      const Worker& first = cluster_.workers.at(supply.holder);
      const auto is_elsewhere = [&](const Holding& holding) {
        const Worker& other = cluster_.workers.at(holding.holder);
        return other.join.store_disk != first.join.store_disk && other.state != WorkerState::kDraining;
      };
      for (const LayerRange gap : catalog_.gaps(name, supply.layers, is_elsewhere)) {
        if (!second_homes.contains(first.id)) second_homes[first.id] = second_home(first);
        if (const Worker* second = second_homes.at(first.id))
          order_copy(name, gap, second->id, first.state == WorkerState::kDraining);
      }
    }
  }
  // A worker of the next plan must also hurry with the copies that it was asked for earlier.
  for (const StageSpec* stage : coming) {
    if (catalog_.awaits_copies(stage->leader())) orders_[stage->leader()].bytes_per_s = 0;
  }
  for (auto& [to, order] : std::exchange(orders_, {})) cluster_.workers.at(to).send(std::move(order));
}

void Stores::order_copy(SegmentName name, LayerRange layers, WorkerId to, bool hurries) {
  wire::CopyT& order = orders_[to];
  if (order.wanted.empty()) order.bytes_per_s = std::numeric_limits<double>::max();
  for (const Holding& holding : catalog_.holdings(name)) {
    if (holding.holder != to && speed(to, holding.holder) > 0)
      order.bytes_per_s = std::min(order.bytes_per_s, kCopyingShare * speed(to, holding.holder));
  }
  if (hurries) order.bytes_per_s = 0;
  order.wanted.push_back(directions({name}, layers, to));
  catalog_.add(name, {to, layers, true});
}

void Stores::clear() {
  for (const auto& [id, worker] : cluster_.workers) worker.send(wire::ClearStoreT{});
}

}  // namespace millrace::coordinator
