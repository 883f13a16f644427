#include "worker/loader.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/units.h"
#include "cluster/costs.h"
#include "engine/timed.h"

namespace millrace::worker {
namespace {

constexpr double kShareOfFreeMemory = 0.85;
constexpr int kTimedVocabulary = 256;

std::uint64_t host_memory_on_offer(const Options& options) {
  if (!options.device.gpu || options.device.unified) return 0;
  return options.host_memory_bytes.value_or(
      options.memory_bytes ? 0 : kShareOfFreeMemory * engine::find_device("cpu").free_bytes);
}

Costs measure(const model::Shape& shape, model::KvType kv_type, int context, const Options& options,
              std::uint64_t host_memory_bytes) {
  Costs costs{.model = cluster::footprint_of(shape, kv_type, context)};
  if (!options.timed_profile.empty()) {
    costs.profile = cluster::read_profile(options.timed_profile);
    return costs;
  }
  costs.profile = profile_of(engine::measure(shape, {options.device.name, options.threads, kv_type}));
  costs.profile.model = shape.name;
  costs.profile.device = options.device.description;
  if (host_memory_bytes > 0 && costs.model.arithmetic.expert_bytes > 0)
    costs.host = {host_memory_bytes, engine::measure_main_memory(options.threads)};
  return costs;
}

std::unique_ptr<engine::Engine> timed_engine(const Loaded& loaded, const model::Shape& shape,
                                             const wire::AssignT& assign, int width) {
  std::vector<int> row_values;
  for (int layer = assign.begin; layer <= assign.end; ++layer) {
    const int real = layer < shape.layers ? shape.anatomy.layers[layer].crossing_values() : 0;
    row_values.push_back(real > 0 && width > 0 ? width : real);
  }
  return engine::make_timed({.layers = {assign.begin, assign.end},
                             .model_layers = shape.layers,
                             .row_values = row_values,
                             .vocabulary = std::min(shape.vocabulary, kTimedVocabulary),
                             .kv_blocks = assign.kv_blocks,
                             .sequences = assign.sequences,
                             .batch_seconds = loaded.expected_s});
}

bool is_same_stage(const wire::AssignT& a, const wire::AssignT& b) {
  const auto terms = [](const wire::AssignT& stage) {
    return std::tuple(stage.begin, stage.end, stage.kv_blocks, stage.sequences, stage.host_expert_layers,
                      stage.context, stage.mtp, stage.share != nullptr);
  };
  return terms(a) == terms(b);
}

}  // namespace

Loader::Loader(wire::Loop& loop, const Options& options, const wire::Key& key, Compute& compute, Peers& peers,
               Reply reply)
    : loop_(loop),
      options_(options),
      key_(key),
      compute_(compute),
      peers_(peers),
      reply_(std::move(reply)),
      memory_bytes_(options.memory_bytes.value_or(kShareOfFreeMemory * options.device.free_bytes)),
      host_memory_bytes_(host_memory_on_offer(options)) {}

Loader::~Loader() { cancel(); }

void Loader::introduce(wire::JoinT& join) const {
  join.memory_bytes = memory_bytes_;
  join.memory_is_chosen = options_.memory_bytes.has_value();
  join.unified = options_.device.unified;
  join.host_memory_bytes = host_memory_bytes_;
  join.host_memory_is_chosen = options_.host_memory_bytes.has_value();
  if (!kept_) return;
  join.held_model = model_->hash;
  join.held_begin = kept_->assign.begin;
  join.held_end = kept_->assign.end;
}

void Loader::start(std::function<wire::Task(const std::atomic<bool>&)> work) {
  cancel();
  cancelled_ = std::make_shared<std::atomic<bool>>(false);
  background_.post([this, work = std::move(work), cancelled = cancelled_] {
    if (*cancelled) return;
    wire::Task then;
    try {
      then = work(*cancelled);
    } catch (const std::exception& error) {
      then = [this, message = std::string(error.what())] { fail(message); };
    }
    loop_.post([cancelled, then = std::move(then)] {
      if (!*cancelled) then();
    });
  });
}

void Loader::cancel() {
  if (cancelled_) *cancelled_ = true;
}

void Loader::fail(const std::string& error) {
  if (!pending_) throw Error("{} cannot run the model: {}", options_.device.name, error);
  log::error("cannot load layers [{}, {}): {}", pending_->assign.begin, pending_->assign.end, error);
  reply_(wire::encode(wire::PreparedT{
      .stage = pending_->assign.stage, .readiness = wire::Readiness::Failed, .error = error}));
  pending_.reset();
}

void Loader::welcome(wire::WelcomeT welcome) {
  const model::KvType kv_type = model::parse_kv_type(welcome.kv_type);
  if (model_ && model_->hash == welcome.model_hash && model_->kv_type == kv_type &&
      model_->context == welcome.context)
    return report_profile();
  kept_.reset();
  model_.reset();
  start([this, kv_type, welcome = std::move(welcome)](const auto&) -> wire::Task {
    const model::ModelFile metadata = open_metadata(welcome.metadata);
    const auto costs = std::make_shared<const Costs>(
        measure(metadata.shape(), kv_type, welcome.context, options_, host_memory_bytes_));
    const auto model =
        std::make_shared<const Model>(welcome.model_hash, kv_type, metadata, welcome.context, costs);
    return [this, model] {
      model_ = model;
      report_profile();
    };
  });
}

void Loader::report_profile() {
  const Costs& costs = *model_->costs;
  reply_(wire::encode(
      wire::MeasuredT{.profile = dump_json(cluster::profile_to_json(costs.profile)),
                      .host_bytes_per_s = costs.host.memory_bytes > 0 ? costs.host.bytes_per_s : 0,
                      .max_batch_tokens = engine::max_batch_tokens(model_->metadata.shape())}));
}

void Loader::assign(wire::AssignT assign) {
  if (!model_ || assign.begin < 0 || assign.begin >= assign.end ||
      assign.end > model_->metadata.shape().layers) {
    throw Error("the coordinator assigned layers that its model does not have");
  }
  if (assign.share &&
      !(wire::share_in(assign.share).is_valid(model_->metadata.shape().anatomy.division.most_members) &&
        assign.members.size() == assign.share->weights.size())) {
    throw Error("the coordinator assigned a share that its model does not have");
  }
  cancel();
  pending_ = {.assign = assign,
              .group = assign.share ? peers_.join_group(assign, options_.coordinator) : nullptr};
  if (auto kept = std::exchange(kept_, {}); kept && is_same_stage(kept->assign, assign)) {
    return serve(std::move(kept->loaded));
  }
  start([this, model = model_, assign = std::move(assign)](const auto& cancelled) -> wire::Task {
    const Weights weights = options_.timed_profile.empty()
                                ? obtain_weights(assign, model->metadata.shape(), options_, key_, cancelled)
                                : Weights{model->metadata};
    return [this, weights] {
      pending_->weights = weights;
      load_if_room();
    };
  });
}

bool Loader::has_room() const {
  if (serving_.empty()) return true;
  const cluster::Footprint& model = model_->costs->model;
  std::uint64_t needed = 0;
  std::uint64_t in_host = 0;
  // In main memory only the blocks that were touched take room; a GPU reserves them all.
  const auto add = [&](const wire::AssignT& stage, int touched_blocks) {
    const LayerRange layers{stage.begin, stage.end};
    in_host += last_experts(model, layers, stage.host_expert_layers);
    needed += stage.weight_bytes +
              (options_.device.gpu ? stage.cache_bytes
                                   : std::min(stage.cache_bytes,
                                              model.cache_bytes(layers, touched_blocks,
                                                                std::min(touched_blocks, stage.sequences))));
  };
  add(pending_->assign, 0);
  for (const auto& [id, stage] : serving_)
    add(stage, followers_.contains(id) ? stage.kv_blocks : compute_.peak_blocks());
  return needed - in_host <= memory_bytes_ && in_host <= host_memory_bytes_;
}

void Loader::load_if_room() {
  if (!pending_ || !pending_->weights || unloading_ > 0) return;
  if (!has_room()) {
    if (std::exchange(pending_->needs_room, true)) return;
    return reply_(wire::encode(
        wire::PreparedT{.stage = pending_->assign.stage, .readiness = wire::Readiness::NeedsRoom}));
  }
  pending_->fetched_bytes = pending_->weights->fetched_bytes;
  start([this, model = model_, weights = *std::exchange(pending_->weights, {}), assign = pending_->assign,
         group = pending_->group](const auto&) -> wire::Task {
    const model::Shape& shape = model->metadata.shape();
    const LayerRange layers{assign.begin, assign.end};
    const double part = model->costs->model.sharing.part_of(wire::share_in(assign.share)).work;
    const auto loaded = std::make_shared<Loaded>(Loaded{
        .group = group,
        .model_layers = shape.layers,
        .kv_blocks = assign.kv_blocks,
        .max_batch_tokens = engine::max_batch_tokens(shape),
        .expected_s = [costs = model->costs, layers, part, in_host = assign.host_expert_layers](auto batch) {
          return part * batch_seconds(*costs, layers, in_host, batch);
        }});
    loaded->engine =
        options_.timed_profile.empty()
            ? engine::load(weights.model, {layers, options_.device.name, options_.threads, assign.kv_blocks,
                                           model->kv_type, assign.context, assign.sequences,
                                           assign.host_expert_layers, group.get(), assign.mtp})
            : timed_engine(*loaded, shape, assign, options_.timed_width);
    return [this, loaded] { serve(std::move(*loaded)); };
  });
}

void Loader::serve(Loaded loaded) {
  const Pending done = *std::exchange(pending_, {});
  const wire::AssignT& assign = serving_[done.assign.stage] = done.assign;
  log::info("{} holds layers [{}, {}): {} of weights ({} fetched) and KV for {} tokens", options_.name,
            assign.begin, assign.end, format_bytes(assign.weight_bytes), format_bytes(done.fetched_bytes),
            std::int64_t{assign.kv_blocks} * kKvBlockTokens);
  if (assign.share && assign.share->member > 0) {
    follow(assign.stage, std::move(loaded));
  } else {
    if (loaded.group) loaded.engine = lead_group(std::move(loaded.engine), loaded.group);
    compute_.add(assign.stage, std::move(loaded));
  }
  reply_(wire::encode(wire::PreparedT{.stage = assign.stage, .fetched_bytes = done.fetched_bytes}));
}

void Loader::follow(StageId stage, Loaded loaded) {
  const auto report = [this, stage](const std::string& cause) {
    loop_.post([this, stage, cause] {
      if (followers_.contains(stage)) reply_(wire::encode(wire::LinkLostT{.stage = stage, .error = cause}));
    });
  };
  followers_[stage] = std::make_shared<Follower>(
      std::move(loaded), Follower::Handlers{std::bind_front(&Compute::record, &compute_), report});
}

void Loader::unload(StageId stage) {
  kept_.reset();
  peers_.leave_group(stage);
  if (pending_ && pending_->assign.stage == stage) {
    cancel();
    pending_.reset();
  }
  if (serving_.erase(stage) == 0) return;
  ++unloading_;
  const auto finish = [this] {
    loop_.post([this] {
      --unloading_;
      load_if_room();
    });
  };
  if (auto follower = followers_.extract(stage)) {
    return background_.post([follower = std::move(follower.mapped()), finish]() mutable {
      follower.reset();
      finish();
    });
  }
  compute_.remove(stage, [finish](Loaded loaded) {
    loaded.engine.reset();
    finish();
  });
}

void Loader::disconnect() {
  cancel();
  pending_.reset();
  // A share is of no use without its group.
  while (!serving_.empty() && serving_.rbegin()->second.share) unload(serving_.rbegin()->first);
  if (serving_.empty()) return;
  const wire::AssignT newest = std::move(serving_.extract(std::prev(serving_.end())).mapped());
  while (!serving_.empty()) unload(serving_.begin()->first);
  ++unloading_;
  compute_.remove(newest.stage, [this, newest, model = model_](Loaded loaded) {
    loop_.post([this, newest, model, held = std::make_shared<Loaded>(std::move(loaded))] {
      --unloading_;
      // A long batch can hold this up until the next coordinator has already spoken.
      if (model == model_ && !pending_ && serving_.empty()) kept_ = {newest, std::move(*held)};
      held->engine.reset();
      load_if_room();
    });
  });
}

}  // namespace millrace::worker
