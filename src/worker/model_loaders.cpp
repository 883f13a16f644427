#include "worker/model_loaders.h"

#include <nlohmann/json.hpp>

#include "cluster/costs.h"
#include "engine/timed.h"
#include "llama/embedder.h"
#include "model/digest.h"
#include "model/embedding_model.h"
#include "worker/weights.h"

namespace millrace::worker {
namespace {

constexpr double kShareBesideSideTasks = 0.85;
constexpr int kTimedVocabulary = 256;

using OnProgress = std::function<void(wire::TransferT)>;

class EmbedderLoader final : public ModelLoader {
 public:
  EmbedderLoader(const Options& options, const wire::Key& key) : options_(options), key_(key) {}

  [[nodiscard]] wire::MeasuredT costs() const override { return {}; }

  Fetched fetch(const wire::AssignT& assign, const Cancelled& cancelled,
                OnProgress on_progress) const override {
    const auto [path, bytes] = obtain_whole_file(assign, {options_, key_, cancelled, std::move(on_progress)});
    const llama::Embedder::Settings settings{
        .ranks = model::embedding_kind(path) == model::EmbeddingKind::kReranking,
        .context = assign.context,
        .gpu = options_.device.gpu ? options_.device.handles[0] : nullptr,
        .threads = options_.threads};
    return {bytes, [path, settings, sha256 = assign.parts[0]->sha256](const std::shared_ptr<Group>&) {
              const auto embedder = std::make_shared<llama::Embedder>(path, settings);
              if (model::remembered_sha256(path) != sha256)
                throw Error("{} changed while it was loaded", path.string());
              return Loaded{.embed = std::bind_front(&llama::Embedder::run, embedder)};
            }};
  }

 private:
  const Options& options_;
  const wire::Key& key_;
};

class DraftLoader final : public ModelLoader {
 public:
  DraftLoader(const wire::ModelT& model, const Options& options, const wire::Key& key)
      : options_(options),
        key_(key),
        vocabulary_(model.draft_vocabulary),
        metadata_(open_metadata(model.metadata)) {}

  [[nodiscard]] wire::MeasuredT costs() const override { return {}; }

  Fetched fetch(const wire::AssignT& assign, const Cancelled& cancelled,
                OnProgress on_progress) const override {
    const model::Shape& shape = metadata_.shape();
    if (assign.begin != 0 || assign.end != shape.layers || vocabulary_ > shape.vocabulary)
      throw Error("the coordinator assigned something other than the whole draft model");
    const Weights weights =
        obtain_weights(assign, shape, {options_, key_, cancelled, std::move(on_progress)});
    const engine::Options settings{.layers = {0, shape.layers},
                                   .device = options_.device.name,
                                   .threads = options_.threads,
                                   .kv_blocks = assign.kv_blocks,
                                   .context = assign.context,
                                   .sequences = assign.sequences};
    const Loaded::Drafting drafting{vocabulary_, assign.sequences, shape.traits.needs_snapshots};
    return {weights.fetched_bytes,
            [model = weights.model, settings, drafting](const std::shared_ptr<Group>&) {
              return Loaded{.engine = engine::load(model, settings), .drafting = drafting};
            }};
  }

 private:
  const Options& options_;
  const wire::Key& key_;
  int vocabulary_;
  model::ModelFile metadata_;
};

class LanguageLoader final : public ModelLoader, public std::enable_shared_from_this<LanguageLoader> {
 public:
  LanguageLoader(const wire::ModelT& model, const Options& options, const wire::Key& key, Measurer& measurer)
      : options_(options),
        key_(key),
        kv_type_(model::parse_kv_type(model.kv_type)),
        context_(model.context),
        metadata_(open_metadata(model.metadata)),
        costs_(measurer.measure(shape(), kv_type_, context_, options, host_memory_on_offer(options))) {}

  [[nodiscard]] wire::MeasuredT costs() const override {
    return {.profile = dump_json(cluster::profile_to_json(costs_.profile)),
            .host_bytes_per_s = costs_.host.memory_bytes > 0 ? costs_.host.bytes_per_s : 0,
            .max_batch_tokens = engine::max_batch_tokens(shape(), options_.device.gpu)};
  }

  Fetched fetch(const wire::AssignT& assign, const Cancelled& cancelled,
                OnProgress on_progress) const override {
    if (assign.begin < 0 || assign.begin >= assign.end || assign.end > shape().layers)
      throw Error("the coordinator assigned layers that its model does not have");
    if (assign.share && !wire::share_in(assign.share).is_valid(shape().traits.tensor_split.most_members))
      throw Error("the coordinator assigned a share that its model does not have");
    const Weights weights =
        is_timed() ? Weights{metadata_}
                   : obtain_weights(assign, shape(), {options_, key_, cancelled, std::move(on_progress)});
    return {weights.fetched_bytes,
            std::bind_front(&LanguageLoader::load, shared_from_this(), weights.model, assign)};
  }

 private:
  [[nodiscard]] const model::Shape& shape() const { return metadata_.shape(); }
  [[nodiscard]] bool is_timed() const { return !options_.timed_profile.empty(); }

  [[nodiscard]] Loaded load(const model::ModelFile& weights, const wire::AssignT& assign,
                            const std::shared_ptr<Group>& group) const {
    const LayerRange layers{assign.begin, assign.end};
    const double share_of_work = costs_.model.sharing.part_of(wire::share_in(assign.share)).work;
    const cluster::StageCosts costs(
        {.profile = std::make_shared<cluster::Profile>(costs_.profile), .host = costs_.host}, costs_.model,
        layers, {assign.host_expert_layers, assign.expert_cache_bytes});
    Loaded loaded{.group = group,
                  .model_layers = shape().layers,
                  .kv_blocks = assign.kv_blocks,
                  .max_batch_tokens = engine::max_batch_tokens(shape(), options_.device.gpu),
                  .needs_snapshots = shape().traits.needs_snapshots,
                  .expected_s = [costs, share_of_work](auto batch) {
                    return share_of_work * batch_seconds(costs, batch);
                  }};
    const std::uint64_t sent_bytes =
        assign.host_expert_layers > 0 ? sent_expert_bytes(costs_.model, layers) : 0;
    const engine::Options settings{.layers = layers,
                                   .device = options_.device.name,
                                   .threads = options_.threads,
                                   .kv_blocks = assign.kv_blocks,
                                   .kv_type = kv_type_,
                                   .context = assign.context,
                                   .sequences = assign.sequences,
                                   .host_expert_layers = assign.host_expert_layers,
                                   .group = group.get(),
                                   .mtp = assign.mtp,
                                   .rope_context = context_,
                                   .working_bytes = options_.device.working_bytes + sent_bytes,
                                   .expert_cache_bytes = assign.expert_cache_bytes};
    loaded.engine = is_timed() ? timed_engine(loaded, assign) : engine::load(weights, settings);
    return loaded;
  }

  [[nodiscard]] std::unique_ptr<engine::Engine> timed_engine(const Loaded& loaded,
                                                             const wire::AssignT& assign) const {
    std::vector<int> row_values;
    for (int layer = assign.begin; layer <= assign.end; ++layer) {
      const int real = layer < shape().layers ? shape().traits.layers[layer].crossing_values() : 0;
      row_values.push_back(real > 0 && options_.timed_width > 0 ? options_.timed_width : real);
    }
    return engine::make_timed({.layers = {assign.begin, assign.end},
                               .model_layers = shape().layers,
                               .row_values = row_values,
                               .vocabulary = std::min(shape().vocabulary, kTimedVocabulary),
                               .kv_blocks = assign.kv_blocks,
                               .sequences = assign.sequences,
                               .batch_seconds = loaded.expected_s});
  }

  const Options& options_;
  const wire::Key& key_;
  model::KvType kv_type_;
  int context_;
  model::ModelFile metadata_;
  Costs costs_;
};

}  // namespace

std::uint64_t memory_on_offer(const Options& options) {
  // A GPU that harvests holds some memory back for side tasks, since KV would otherwise fill it.
  const double share = options.harvest && options.device.gpu ? kShareBesideSideTasks : 1;
  return options.memory_bytes.value_or(share * options.device.usable_bytes);
}

std::uint64_t host_memory_on_offer(const Options& options) {
  if (!options.device.gpu || options.device.unified || options.device.handles.size() > 1) return 0;
  // What is free is read once, before this worker has taken any of it.
  static const std::uint64_t free_bytes = engine::find_device("cpu").usable_bytes;
  return options.host_memory_bytes.value_or(options.memory_bytes ? 0 : free_bytes);
}

std::shared_ptr<const ModelLoader> measure_model(const wire::ModelT& model, const Options& options,
                                                 const wire::Key& key, Measurer& measurer) {
  if (model.metadata.empty()) return std::make_shared<EmbedderLoader>(options, key);
  if (model.draft_vocabulary > 0) return std::make_shared<DraftLoader>(model, options, key);
  return std::make_shared<LanguageLoader>(model, options, key, measurer);
}

}  // namespace millrace::worker
