#include "worker/loader.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/units.h"
#include "engine/timed.h"
#include "worker/costs.h"

namespace millrace::worker {
namespace {

constexpr double kShareOfFreeMemory = 0.85;
constexpr int kTimedVocabulary = 256;

std::shared_ptr<const cluster::Profile> measure(const model::ModelFile& metadata, engine::KvType kv_type,
                                                const Options& options) {
  if (!options.timed_profile.empty()) {
    return std::make_shared<cluster::Profile>(cluster::read_profile(options.timed_profile));
  }
  cluster::Profile profile = profile_of(engine::measure(
      metadata, {.device = options.device.name, .threads = options.threads, .kv_type = kv_type}));
  profile.model = metadata.shape().name;
  profile.device = options.device.description;
  return std::make_shared<cluster::Profile>(std::move(profile));
}

std::unique_ptr<engine::Engine> timed_engine(const Loaded& loaded, LayerRange layers, int vocabulary) {
  return engine::make_timed(
      {.layers = layers,
       .model_layers = loaded.model_layers,
       .width = loaded.width,
       .vocabulary = std::min(vocabulary, kTimedVocabulary),
       .kv_blocks = loaded.kv_blocks,
       .batch_seconds = [profile = loaded.profile, layers, total = loaded.model_layers](auto batch) {
         return batch_seconds(*profile, layers, total, batch);
       }});
}

}  // namespace

Loader::Loader(wire::Loop& loop, const Options& options, const wire::Key& key, Compute& compute, Reply reply)
    : loop_(loop),
      options_(options),
      key_(key),
      compute_(compute),
      reply_(std::move(reply)),
      memory_bytes_(options.memory_bytes.value_or(kShareOfFreeMemory * options.device.free_bytes)) {}

Loader::~Loader() { cancel(); }

void Loader::introduce(wire::JoinT& join) const {
  join.memory_bytes = memory_bytes_;
  join.memory_is_chosen = options_.memory_bytes.has_value();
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
  if (!pending_) throw UselessDevice(options_.device.name, error);
  log::error("cannot load layers [{}, {}): {}", pending_->assign.begin, pending_->assign.end, error);
  reply_(wire::encode(wire::PreparedT{
      .stage = pending_->assign.stage, .readiness = wire::Readiness::Failed, .error = error}));
  pending_.reset();
}

void Loader::welcome(wire::WelcomeT welcome) {
  if (model_ && model_->hash == welcome.model_hash && model_->kv_type_asked == welcome.kv_type)
    return report_profile();
  kept_.reset();
  model_.reset();
  start([this, welcome = std::move(welcome)](const auto&) -> wire::Task {
    const model::ModelFile metadata = open_metadata(welcome.metadata);
    const engine::KvType kv_type = engine::resolve_kv_type(engine::parse_kv_type(welcome.kv_type), metadata);
    const auto model = std::make_shared<const Model>(welcome.model_hash, welcome.kv_type, metadata, kv_type,
                                                     measure(metadata, kv_type, options_));
    return [this, model] {
      model_ = model;
      report_profile();
    };
  });
}

void Loader::report_profile() {
  const model::Shape& shape = model_->metadata.shape();
  cluster::Profile profile = *model_->profile;
  const double jitter = std::exchange(profile.jitter, 0);
  reply_(wire::encode(wire::MeasuredT{.profile = dump_json(cluster::profile_to_json(profile)),
                                      .kv_block_bytes = engine::kv_block_bytes(shape, model_->kv_type),
                                      .max_batch_tokens = engine::max_batch_tokens(shape),
                                      .jitter = jitter}));
}

void Loader::assign(wire::AssignT assign) {
  if (!model_ || assign.begin < 0 || assign.begin >= assign.end ||
      assign.end > model_->metadata.shape().layers) {
    throw Error("the coordinator assigned layers that its model does not have");
  }
  cancel();
  pending_ = {.assign = assign};
  if (auto kept = std::exchange(kept_, {}); kept && kept->assign.begin == assign.begin &&
                                            kept->assign.end == assign.end &&
                                            kept->assign.kv_blocks == assign.kv_blocks) {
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
  const std::uint64_t block_bytes = engine::kv_block_bytes(model_->metadata.shape(), model_->kv_type);
  // In main memory only the blocks that were touched take room; a GPU reserves them all.
  const auto bytes = [&](const wire::AssignT& stage, int touched_blocks) {
    return stage.weight_bytes +
           (options_.device.gpu ? stage.kv_blocks : touched_blocks) * block_bytes * (stage.end - stage.begin);
  };
  std::uint64_t needed = bytes(pending_->assign, 0);
  for (const auto& [id, stage] : serving_) needed += bytes(stage, compute_.peak_blocks());
  return needed <= memory_bytes_;
}

void Loader::load_if_room() {
  if (!pending_ || !pending_->weights || unloading_ > 0) return;
  if (!has_room()) {
    if (std::exchange(pending_->needs_room, true)) return;
    return reply_(wire::encode(
        wire::PreparedT{.stage = pending_->assign.stage, .readiness = wire::Readiness::NeedsRoom}));
  }
  pending_->fetched_bytes = pending_->weights->fetched_bytes;
  start([this, model = model_, weights = *std::exchange(pending_->weights, {}),
         assign = pending_->assign](const auto&) -> wire::Task {
    const model::Shape& shape = model->metadata.shape();
    const LayerRange layers{assign.begin, assign.end};
    const auto loaded = std::make_shared<Loaded>(
        Loaded{.model_layers = shape.layers,
               .width = options_.timed_width > 0 ? options_.timed_width : shape.width,
               .kv_blocks = assign.kv_blocks,
               .max_batch_tokens = engine::max_batch_tokens(shape),
               .profile = model->profile});
    loaded->engine = options_.timed_profile.empty()
                         ? engine::load(weights.model, {layers, options_.device.name, options_.threads,
                                                        assign.kv_blocks, model->kv_type})
                         : timed_engine(*loaded, layers, shape.vocabulary);
    return [this, loaded] { serve(std::move(*loaded)); };
  });
}

void Loader::serve(Loaded loaded) {
  const Pending done = *std::exchange(pending_, {});
  const wire::AssignT& assign = serving_[done.assign.stage] = done.assign;
  log::info("{} holds layers [{}, {}): {} of weights ({} fetched) and KV for {} tokens", options_.name,
            assign.begin, assign.end, format_bytes(assign.weight_bytes), format_bytes(done.fetched_bytes),
            std::int64_t{assign.kv_blocks} * kKvBlockTokens);
  compute_.add(assign.stage, std::move(loaded));
  reply_(wire::encode(wire::PreparedT{.stage = assign.stage, .fetched_bytes = done.fetched_bytes}));
}

void Loader::unload(StageId stage) {
  kept_.reset();
  if (pending_ && pending_->assign.stage == stage) {
    cancel();
    pending_.reset();
  }
  if (serving_.erase(stage) == 0) return;
  ++unloading_;
  compute_.remove(stage, [this](Loaded loaded) {
    loaded.engine.reset();
    loop_.post([this] {
      --unloading_;
      load_if_room();
    });
  });
}

void Loader::disconnect() {
  cancel();
  pending_.reset();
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
