#include "worker/loader.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cluster/costs.h"
#include "engine/timed.h"
#include "model/digest.h"
#include "model/embedding_model.h"

namespace millrace::worker {
namespace {

constexpr double kShareBesideSideTasks = 0.85;
constexpr int kTimedVocabulary = 256;

std::uint64_t memory_on_offer(const Options& options) {
  // KV would fill the GPU, and side tasks need some of it.
  const double share = options.harvest && options.device.gpu ? kShareBesideSideTasks : 1;
  return options.memory_bytes.value_or(share * options.device.usable_bytes);
}

std::uint64_t host_memory_on_offer(const Options& options) {
  if (!options.device.gpu || options.device.unified || options.device.handles.size() > 1) return 0;
  return options.host_memory_bytes.value_or(options.memory_bytes ? 0
                                                                 : engine::find_device("cpu").usable_bytes);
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
                      stage.expert_cache_bytes, stage.context, stage.mtp, stage.share != nullptr);
  };
  return terms(a) == terms(b);
}

}  // namespace

Loader::Loader(Premises& premises, Compute::Account& account, Reply reply)
    : premises_(premises),
      account_(account),
      reply_(std::move(reply)),
      memory_bytes_(memory_on_offer(options_)),
      host_memory_bytes_(host_memory_on_offer(options_)) {
  premises.loaders.push_back(this);
}

Loader::~Loader() { cancel(); }

void Loader::introduce(wire::JoinT& join) const {
  join.memory_bytes = memory_bytes_;
  join.memory_is_chosen = options_.memory_bytes.has_value();
  join.working_bytes =
      options_.memory_bytes ? 0 : options_.device.working_bytes * options_.device.handles.size();
  join.gpus = options_.device.gpu ? static_cast<int>(options_.device.handles.size()) : 0;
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
  if (!pending_) {
    const std::string cause = std::format("{} cannot run the model: {}", options_.device.name, error);
    return reply_(wire::encode(wire::PreparedT{.readiness = wire::Readiness::Failed, .error = cause}));
  }
  log::error("cannot load layers [{}, {}): {}", pending_->assign.begin, pending_->assign.end, error);
  reply_(wire::encode(wire::PreparedT{
      .stage = pending_->assign.stage, .readiness = wire::Readiness::Failed, .error = error}));
  premises_.port.leave_group(pending_->assign.stage);
  pending_.reset();
  room_was_freed();
}

void Loader::welcome(wire::WelcomeT welcome) {
  embeds_ = welcome.embeds;
  if (embeds_) return forget();
  const model::KvType kv_type = model::parse_kv_type(welcome.kv_type);
  if (model_ && model_->hash == welcome.model_hash && model_->kv_type == kv_type &&
      model_->context == welcome.context)
    return report_profile();
  kept_.reset();
  model_.reset();
  room_was_freed();
  start([this, kv_type, welcome = std::move(welcome)](const auto&) -> wire::Task {
    const model::ModelFile metadata = open_metadata(welcome.metadata);
    const auto costs = std::make_shared<const Costs>(
        premises_.measurer.measure(metadata.shape(), kv_type, welcome.context, options_, host_memory_bytes_));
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
  reply_(wire::encode(wire::MeasuredT{
      .profile = dump_json(cluster::profile_to_json(costs.profile)),
      .host_bytes_per_s = costs.host.memory_bytes > 0 ? costs.host.bytes_per_s : 0,
      .max_batch_tokens = engine::max_batch_tokens(model_->metadata.shape(), options_.device.gpu)}));
}

Errand Loader::errand_for(StageId stage, const std::atomic<bool>& cancelled) const {
  return {options_, premises_.key, cancelled, [this, stage](wire::TransferT transfer) {
            transfer.stage = stage;
            loop_.post([this, transfer] {
              if (pending_ && pending_->assign.stage == transfer.stage) reply_(wire::encode(transfer));
            });
          }};
}

void Loader::assign_embedder(wire::AssignT assign) {
  pending_ = {.assign = assign};
  start([this, assign = std::move(assign)](const auto& cancelled) -> wire::Task {
    const auto [path, fetched_bytes] = obtain_whole_file(assign, errand_for(assign.stage, cancelled));
    const auto load = [this, path, sha256 = assign.parts[0]->sha256,
                       context = assign.context]() -> wire::Task {
      const auto embedder = std::make_shared<llama::Embedder>(
          path, llama::Embedder::Settings{model::embedding_kind(path) == model::EmbeddingKind::kReranking,
                                          context, options_.device.gpu ? options_.device.handles[0] : nullptr,
                                          options_.threads});
      if (model::remembered_sha256(path) != sha256)
        throw Error("{} changed while it was loaded", path.string());
      return [this, embedder] {
        const Pending done = *std::exchange(pending_, {});
        embedder_ = embedder;
        embedder_bytes_ = done.assign.weight_bytes;
        reply_(
            wire::encode(wire::PreparedT{.stage = done.assign.stage, .fetched_bytes = done.fetched_bytes}));
      };
    };
    return [this, load, fetched_bytes] {
      pending_->fetched_bytes = fetched_bytes;
      pending_->load = load;
      load_if_room();
    };
  });
}

void Loader::assign(wire::AssignT assign) {
  if (embeds_) return assign_embedder(std::move(assign));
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
  if (pending_) premises_.port.leave_group(pending_->assign.stage);
  pending_ = {.assign = assign,
              .group = assign.share ? premises_.port.join_group(assign, options_.coordinator) : nullptr};
  if (auto kept = std::exchange(kept_, {}); kept && is_same_stage(kept->assign, assign)) {
    return serve(std::move(kept->loaded));
  }
  room_was_freed();
  start([this, model = model_, assign = std::move(assign)](const auto& cancelled) -> wire::Task {
    const Weights weights =
        options_.timed_profile.empty()
            ? obtain_weights(assign, model->metadata.shape(), errand_for(assign.stage, cancelled))
            : Weights{model->metadata};
    return [this, model, weights] {
      pending_->fetched_bytes = weights.fetched_bytes;
      pending_->load = [this, model, weights, assign = pending_->assign,
                        group = pending_->group]() -> wire::Task {
        const auto loaded = std::make_shared<Loaded>(load(*model, weights, assign, group));
        return [this, loaded] { serve(std::move(*loaded)); };
      };
      load_if_room();
    };
  });
}

// As the other models count it: with all the KV that it may come to use.
std::uint64_t Loader::held_bytes() const {
  std::uint64_t bytes = embedder_bytes_;
  const auto add = [&](const wire::AssignT& stage) {
    bytes += embeds_ ? stage.weight_bytes : stage.device_bytes;
  };
  for (const auto& [id, stage] : serving_) add(stage);
  if (kept_) add(kept_->assign);
  if (pending_ && pending_->is_loading) add(pending_->assign);
  return bytes;
}

void Loader::room_was_freed() {
  for (Loader* loader : premises_.loaders) loader->load_if_room();
}

bool Loader::has_room() const {
  std::uint64_t needed = 0;
  for (const Loader* other : premises_.loaders) needed += other == this ? 0 : other->held_bytes();
  if (serving_.empty() && needed == 0) return true;
  if (embeds_) return needed + pending_->assign.weight_bytes <= memory_bytes_;
  const cluster::Footprint& model = model_->costs->model;
  std::uint64_t in_host = 0;
  // In main memory only the blocks that were touched take room; a GPU reserves them all.
  const auto add = [&](const wire::AssignT& stage, int touched_blocks) {
    const std::uint64_t touched = model.cache_bytes({stage.begin, stage.end}, touched_blocks,
                                                    std::min(touched_blocks, stage.sequences));
    in_host += stage.host_bytes;
    needed +=
        options_.device.gpu ? stage.device_bytes : stage.weight_bytes + std::min(stage.cache_bytes, touched);
  };
  add(pending_->assign, 0);
  for (const auto& [id, stage] : serving_)
    add(stage, followers_.contains(id) ? stage.kv_blocks : compute_.peak_blocks(account_));
  // Two stages of one model each have their own working memory, and nothing was set aside for the second.
  if (!serving_.empty() && !options_.memory_bytes)
    needed += options_.device.working_bytes * options_.device.handles.size();
  return needed <= memory_bytes_ && in_host <= host_memory_bytes_;
}

void Loader::load_if_room() {
  if (!pending_ || !pending_->load || std::ranges::any_of(premises_.loaders, &Loader::unloading_)) return;
  if (!has_room()) {
    if (std::exchange(pending_->needs_room, true)) return;
    return reply_(wire::encode(
        wire::PreparedT{.stage = pending_->assign.stage, .readiness = wire::Readiness::NeedsRoom}));
  }
  pending_->is_loading = true;
  start([load = std::exchange(pending_->load, {})](const auto&) { return load(); });
}

Loaded Loader::load(const Model& model, const Weights& weights, const wire::AssignT& assign,
                    const std::shared_ptr<GroupLinks>& group) const {
  const model::Shape& shape = model.metadata.shape();
  const LayerRange layers{assign.begin, assign.end};
  const double part = model.costs->model.sharing.part_of(wire::share_in(assign.share)).work;
  Loaded loaded{.group = group,
                .model_layers = shape.layers,
                .kv_blocks = assign.kv_blocks,
                .max_batch_tokens = engine::max_batch_tokens(shape, options_.device.gpu),
                .expected_s = [costs = model.costs, layers, part, in_host = assign.host_expert_layers,
                               cached = assign.expert_cache_bytes](auto batch) {
                  return part * batch_seconds(*costs, layers, in_host, cached, batch);
                }};
  const std::uint64_t sent_bytes =
      assign.host_expert_layers > 0 ? sent_expert_bytes(model.costs->model, layers) : 0;
  const engine::Options settings{.layers = layers,
                                 .device = options_.device.name,
                                 .threads = options_.threads,
                                 .kv_blocks = assign.kv_blocks,
                                 .kv_type = model.kv_type,
                                 .context = assign.context,
                                 .sequences = assign.sequences,
                                 .host_expert_layers = assign.host_expert_layers,
                                 .group = group.get(),
                                 .mtp = assign.mtp,
                                 .rope_context = model.context,
                                 .working_bytes = options_.device.working_bytes + sent_bytes,
                                 .expert_cache_bytes = assign.expert_cache_bytes};
  loaded.engine = options_.timed_profile.empty() ? engine::load(weights.model, settings)
                                                 : timed_engine(loaded, shape, assign, options_.timed_width);
  return loaded;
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
    compute_.add(account_, assign.stage, std::move(loaded));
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
      std::move(loaded),
      Follower::Handlers{std::bind_front(&Compute::record, &compute_, std::ref(account_)), report});
}

void Loader::unload(StageId stage) {
  kept_.reset();
  embedder_.reset();
  embedder_bytes_ = 0;
  premises_.port.leave_group(stage);
  if (pending_ && pending_->assign.stage == stage) {
    cancel();
    pending_.reset();
  }
  if (serving_.erase(stage) == 0) return room_was_freed();
  ++unloading_;
  const auto finish = [this] {
    loop_.post([this] {
      --unloading_;
      room_was_freed();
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

void Loader::forget() {
  disconnect();
  kept_.reset();
  model_.reset();
  room_was_freed();
}

void Loader::disconnect() {
  cancel();
  if (pending_) premises_.port.leave_group(pending_->assign.stage);
  pending_.reset();
  embedder_.reset();
  embedder_bytes_ = 0;
  // A share is of no use without its group.
  while (!serving_.empty() && serving_.rbegin()->second.share) unload(serving_.rbegin()->first);
  if (serving_.empty()) return room_was_freed();
  const wire::AssignT newest = std::move(serving_.extract(std::prev(serving_.end())).mapped());
  while (!serving_.empty()) unload(serving_.begin()->first);
  ++unloading_;
  compute_.remove(newest.stage, [this, newest, model = model_](Loaded loaded) {
    loop_.post([this, newest, model, held = std::make_shared<Loaded>(std::move(loaded))] {
      --unloading_;
      // A long batch can hold this up until the next coordinator has already spoken.
      if (model == model_ && !pending_ && serving_.empty()) kept_ = {newest, std::move(*held)};
      held->engine.reset();
      room_was_freed();
    });
  });
}

}  // namespace millrace::worker
