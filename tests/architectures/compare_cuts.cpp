// Usage: compare_cuts GGUF [DEVICE [REFERENCE]]
// Runs a model at every legal cut, and prints as JSON how far its logits are from those of plain, unsplit
// llama.cpp on the same device. An error is the root mean square of the difference over that of the logits,
// in the worst row. With a REFERENCE, which is GGUF or its weights in F32, it instead compares one engine and
// groups of several shapes with an engine that runs that.
#include <llama-cpp.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <ranges>

#include "base/error.h"
#include "base/json.h"
#include "base/random.h"
#include "engine/devices.h"
#include "thread_group.h"

namespace millrace {
namespace {

using engine::BatchEntry;
using engine::KvType;
using Rows = std::vector<std::vector<float>>;

constexpr int kContext = 256;
constexpr int kSequences = 4;
constexpr int kLogitRows = 3;
constexpr std::uint64_t kWorkingBytes = 50'000'000;

// Tokens from `position` on, which depend on the sequence and the variant.
struct Step {
  int sequence;
  int position;
  int tokens;
  int variant = 0;
  int parent = 0;
  Snapshots snapshots{};
  int logit_rows = std::min(tokens, kLogitRows);
};
using Script = std::vector<std::vector<Step>>;

// Prompts that outgrow the window, then slices and decodes, apart and mixed.
const Script kPlain{
    {{1, 0, 45}, {2, 0, 9}}, {{1, 45, 1}, {2, 9, 31}}, {{1, 46, 1}, {2, 40, 1}}, {{1, 47, 1}}};
// A fork from a snapshot, rejected drafts, and a fork from an end.
const Script kBranching{{{1, 0, 50, 0, 0, {0, 37, 0}}, {2, 0, 9}},
                        {{1, 50, 5, 1, 0, {0, 0, 50}}, {2, 9, 1}},
                        {{1, 50, 3}, {3, 37, 6, 0, 1}},
                        {{1, 53, 1}, {3, 43, 1}, {4, 10, 4, 0, 2}},
                        {{2, 10, 1}, {4, 14, 1}}};

// The same tokens, each in a batch of its own, and in other cells of the caches.
Script token_by_token(const Script& script) {
  Script apart{{{.sequence = kSequences, .position = 0, .tokens = 27, .logit_rows = 0}}};
  for (const std::vector<Step>& steps : script) {
    for (const Step& step : steps) {
      for (int i = 0; i < step.tokens; ++i) {
        apart.push_back({{step.sequence, step.position + i, 1}});
        apart.back()[0].logit_rows = step.tokens - i <= kLogitRows ? 1 : 0;
      }
    }
  }
  return apart;
}

std::vector<Token> tokens_of(const Step& step) {
  std::vector<Token> tokens(step.tokens);
  for (int i = 0; i < step.tokens; ++i)
    tokens[i] = static_cast<Token>(mix((step.sequence * 2 + step.variant) * 1000 + step.position + i) % 128);
  return tokens;
}

// llama.cpp by its public calls. A sequence that forks or goes back is computed again from its start.
Rows reference(llama_model* model, const model::Shape& shape, KvType kv_type, const Script& script) {
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = kContext;
  params.n_seq_max = kSequences;
  params.n_threads = params.n_threads_batch = 1;
  params.kv_unified = true;
  params.swa_full = false;
  params.pooling_type = LLAMA_POOLING_TYPE_NONE;
  params.type_k = params.type_v = static_cast<ggml_type>(stored_kv_type(kv_type, shape));
  // Flash attention would round an F32 cache.
  if (kv_type == KvType::kF32) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  const llama_context_ptr context(llama_init_from_model(model, params));
  if (!context) throw Error("llama.cpp cannot run the model");
  std::map<int, std::vector<Token>> histories;
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context.get()));
  std::vector<int> outputs;
  Rows rows;
  for (const std::vector<Step>& steps : script) {
    for (const Step& step : steps) {
      std::vector<Token>& history = histories[step.sequence];
      const int first = step.position == std::ssize(history) ? step.position : 0;
      if (first == 0) llama_memory_seq_rm(llama_get_memory(context.get()), step.sequence - 1, -1, -1);
      if (step.parent != 0) history = histories[step.parent];
      history.resize(step.position);
      std::ranges::copy(tokens_of(step), std::back_inserter(history));
      for (int position = first; position < std::ssize(history); ++position) {
        const int i = llama_batch_ext_add_token(batch.get(), step.sequence - 1, history[position]);
        const llama_pos positions[] = {position, position, position, 0};
        llama_batch_ext_set_pos(batch.get(), i, positions);
        const bool wanted = position >= std::ssize(history) - step.logit_rows;
        // For this one, llama.cpp hands back the wrong rows unless all are asked for.
        llama_batch_ext_set_output_logits(batch.get(), i, wanted || shape.traits.architecture == "cogvlm");
        if (wanted) outputs.push_back(i);
      }
      if (shape.traits.shares_batches && &step != &steps.back()) continue;
      if (llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0)
        throw Error("llama.cpp cannot decode");
      for (const int i : std::exchange(outputs, {})) {
        const float* logits = llama_get_logits_ith(context.get(), i);
        rows.emplace_back(logits, logits + shape.vocabulary);
      }
      llama_batch_ext_clear(batch.get());
    }
  }
  return rows;
}

struct Setup {
  const model::ModelFile& model;
  std::string device;
  KvType kv_type;
  int host_expert_layers = 0;
  std::vector<int> weights;       // Of the members, if each stage is a group.
  const char* kernels = nullptr;  // A value for MILLRACE_KERNELS.
};

std::unique_ptr<engine::Engine> load(const Setup& setup, LayerRange layers) {
  const engine::Options options{.layers = layers,
                                .device = setup.device,
                                .kv_blocks = kContext / kKvBlockTokens,
                                .kv_type = setup.kv_type,
                                .context = kContext,
                                .sequences = kSequences,
                                .host_expert_layers = setup.host_expert_layers,
                                .working_bytes = kWorkingBytes};
  setup.kernels != nullptr ? setenv("MILLRACE_KERNELS", setup.kernels, 1) : unsetenv("MILLRACE_KERNELS");
  if (setup.weights.empty()) return engine::load(setup.model, options);
  return std::make_unique<ThreadGroup>(setup.model, options, setup.weights);
}

// Odd sequences reach the last stage at `odd_cut`, and even ones at `even_cut`, where it begins. 0 is no cut.
Rows split(const Setup& setup, int odd_cut, int even_cut, const Script& script) {
  std::map<int, std::unique_ptr<engine::Engine>> firsts;
  for (const int cut : {odd_cut, even_cut}) {
    if (cut > 0 && !firsts.contains(cut)) firsts[cut] = load(setup, {0, cut});
  }
  const auto last = load(setup, {even_cut, setup.model.shape().layers});
  Rows rows;
  for (const std::vector<Step>& steps : script) {
    std::vector<std::vector<Token>> tokens;
    std::vector<BatchEntry> batch;
    batch.reserve(steps.size());
    const auto cut_of = [&](const BatchEntry& entry) { return entry.sequence % 2 == 1 ? odd_cut : even_cut; };
    for (const Step& step : steps) {
      batch.push_back({.sequence = static_cast<engine::SequenceId>(step.sequence),
                       .position = step.position,
                       .tokens = step.tokens,
                       .token_ids = tokens.emplace_back(tokens_of(step)),
                       .logit_rows = step.logit_rows,
                       .parent = static_cast<engine::SequenceId>(step.parent),
                       .snapshots = step.snapshots});
    }
    for (const auto& first : firsts) {
      const auto passes = [&](const BatchEntry& entry) { return cut_of(entry) == first.first; };
      std::vector<BatchEntry> own;
      std::ranges::copy_if(batch, std::back_inserter(own), passes);
      const auto outputs = first.second->run(own, {});
      std::size_t next = 0;
      for (BatchEntry& entry : batch) {
        if (!passes(entry)) continue;
        entry.layer = first.first;
        entry.activations = outputs[next++];
      }
    }
    std::vector<Rows> by_entry(batch.size());
    last->run(batch, [&](std::size_t entry, int, const Logits& sent) {
      const std::span<float> logits = sent.whole();
      by_entry[entry].emplace_back(logits.begin(), logits.end());
    });
    for (const Rows& own : by_entry) rows.insert(rows.end(), own.begin(), own.end());
  }
  return rows;
}

// The stages of one route, through which one sequence at a time passes.
class Pipeline {
 public:
  Pipeline(const Setup& setup, int cut) {
    if (cut > 0) stages_.push_back(load(setup, {0, cut}));
    stages_.push_back(load(setup, {cut, setup.model.shape().layers}));
  }

  Rows run(const Step& step, std::span<const Segment> checkpoints = {}) {
    const std::vector<Token> tokens = tokens_of(step);
    BatchEntry entry{.sequence = static_cast<engine::SequenceId>(step.sequence),
                     .position = step.position,
                     .tokens = step.tokens,
                     .token_ids = tokens,
                     .logit_rows = step.logit_rows,
                     .snapshots = step.snapshots,
                     .checkpoints = checkpoints};
    Rows rows;
    for (const auto& stage : stages_) {
      entry.layer = stage->layers().begin;
      entry.activations = stage->run({&entry, 1}, [&](std::size_t, int, const Logits& logits) {
        rows.emplace_back(logits.whole().begin(), logits.whole().end());
      })[0];
    }
    return rows;
  }

  [[nodiscard]] const auto& stages() const { return stages_; }

 private:
  std::vector<std::unique_ptr<engine::Engine>> stages_;
};

// Saves a sequence under one split, and restores it into other cells under another. Returns the logits that
// follow without and with the restore. If `rolls_back`, the checkpoint is copied from a snapshot after
// rejected drafts, and otherwise in the middle of a prefill chunk.
std::pair<Rows, Rows> restore(const Setup& from, int from_cut, const Setup& to, int to_cut, bool rolls_back) {
  constexpr int kSaved = 141;
  const std::vector<Segment> segments{{{0}, 0, 64}, {{1}, 64, 128}, {{2}, 128, kSaved, true}};
  const Step next{1, kSaved, 9};
  Pipeline saver(from, from_cut);
  saver.run({1, 0, 70});
  saver.run({2, 0, 9});
  saver.run({1, 70, 60});
  const bool in_passing = from.model.shape().traits.needs_snapshots && !rolls_back;
  saver.run({1, 130, 15, 0, 0, {0, 0, kSaved}}, std::span(segments).last(in_passing ? 1 : 0));
  std::map<SegmentName, std::vector<std::string>> store;
  for (const auto& stage : saver.stages()) {
    for (const Segment& segment : std::span(segments).first(in_passing ? 2 : 3)) stage->copy_out(1, segment);
    stage->finish();
    for (auto& [name, bytes] : stage->take_copies())
      std::ranges::move(bytes.layers, std::back_inserter(store[name]));
  }

  Pipeline restorer(to, to_cut);
  restorer.run({3, 0, 27});
  for (const auto& stage : restorer.stages())
    stage->reserve(1, stage->layers().begin, tokens_of({1, 0, kSaved}));
  for (const Segment& segment : std::views::reverse(segments)) {
    restorer.run({3, 29 - static_cast<int>(segment.name.high), 1});
    for (const auto& stage : restorer.stages()) {
      const auto [begin, end] = stage->layers();
      const auto layers = store.at(segment.name).begin();
      stage->copy_in(1, segment, {begin, {layers + begin, layers + end}});
    }
  }
  return {saver.run(next), restorer.run(next)};
}

double error_of(const Rows& actual, const Rows& expected) {
  constexpr double kBroken = 1e9;
  double worst = actual.size() == expected.size() ? 0 : kBroken;
  for (std::size_t row = 0; row < actual.size() && worst < kBroken; ++row) {
    double difference = 0;
    double size = 0;
    for (std::size_t i = 0; i < actual[row].size(); ++i) {
      if (std::isinf(expected[row][i]) && actual[row][i] == expected[row][i]) continue;
      difference += std::pow(double{actual[row][i]} - expected[row][i], 2);
      size += std::pow(expected[row][i], 2);
    }
    worst = std::isfinite(difference / size) ? std::max(worst, std::sqrt(difference / size)) : kBroken;
  }
  return worst;
}

// An F32 cache would turn a GPU's flash attention off, which no user does.
KvType most_exact_type(const std::string& device) {
  return engine::find_device(device).gpu ? KvType::kF16 : KvType::kF32;
}

Json compare(const model::ModelFile& model, const std::string& device) {
  const model::Shape& shape = model.shape();
  llama_model_params params = llama_model_default_params();
  const engine::Device found = engine::find_device(device);
  std::array<ggml_backend_dev_t, 2> gpus{found.gpu ? found.handles[0] : nullptr};
  params.devices = gpus.data();
  const KvType exact_type = most_exact_type(device);
  const llama_model_ptr whole(llama_model_load_from_file(model.files()[0].c_str(), params));
  if (!whole) throw Error("llama.cpp cannot load the model");
  const Rows plain = reference(whole.get(), shape, KvType::kF16, kPlain);
  const Rows exact = reference(whole.get(), shape, exact_type, kBranching);
  const Rows other_cache = reference(whole.get(), shape, found.gpu ? KvType::kF32 : KvType::kF16, kBranching);
  Script other = kBranching;
  other[0][0].variant = 1;
  // Every later row depends on that first prompt only through the caches.
  Rows control = reference(whole.get(), shape, exact_type, other);
  std::copy_n(exact.begin(), kLogitRows, control.begin());

  const Setup ours{model, device, exact_type};
  Json result = {
      {"architecture", shape.traits.architecture},
      {"layers", shape.layers},
      {"snapshots", shape.traits.needs_snapshots},
      {"control", error_of(control, exact)},
      // How far llama.cpp is from itself when only its attention rounds otherwise.
      {"rounding", found.gpu ? error_of(exact, other_cache) : error_of(other_cache, exact)},
      {"our kernels with F16 KV", error_of(split({model, device, KvType::kF16, 1}, 0, 0, kBranching), exact)},
      {"batching", error_of(split(ours, 0, 0, token_by_token(kPlain)), split(ours, 0, 0, kPlain))},
      {"forbidden", Json::object()},
      {"cuts", Json::object()}};
  for (int cut = 0, previous = 0; cut < shape.layers; ++cut) {
    if (const std::string& why = shape.traits.layers[cut].forbidden; !why.empty()) {
      result["forbidden"][std::to_string(cut)] = why;
      continue;
    }
    Json& errors = result["cuts"][std::to_string(cut)];
    errors["its kernels"] =
        error_of(split({model, device, KvType::kF16, 0, {}, "ggml"}, cut, cut, kPlain), plain);
    errors["our kernels"] =
        error_of(split({model, device, exact_type, 1}, cut, std::exchange(previous, cut), kBranching), exact);
  }
  const int last_cut = std::stoi(std::prev(result["cuts"].end()).key());
  const auto [kept, restored] = restore(ours, last_cut, ours, 0, false);
  const auto [kept_whole, restored_split] = restore(ours, 0, ours, last_cut, true);
  result["restoring"] = std::max(error_of(restored, kept), error_of(restored_split, kept_whole));
  // Each set of kernels arranges recurrent states in a way of its own.
  const Setup theirs{model, device, exact_type, 0, {}, "ggml"};
  const Setup portable{model, device, exact_type, 0, {}, "portable"};
  result["restoring with other kernels"] =
      std::max(error_of(restore(ours, 0, theirs, 0, false).second, kept),
               error_of(restore(portable, 0, ours, 0, false).second, kept));
  return result;
}

Json compare_groups(const model::ModelFile& model, const model::ModelFile& reference,
                    const std::string& device) {
  const llama::TensorSplit& tensor_split = model.shape().traits.tensor_split;
  if (!tensor_split.obstacle.empty()) throw Error("{}", tensor_split.obstacle);
  const Rows exact = split({reference, device, most_exact_type(device)}, 0, 0, kBranching);
  const auto error = [&](const std::vector<int>& weights, int cut) {
    return error_of(split({model, device, most_exact_type(device), 0, weights}, cut, cut, kBranching), exact);
  };
  Json errors = {{"1:1", error({1, 1}, 0)}, {"1:3, two stages", error({1, 3}, model.shape().layers / 2)}};
  if (tensor_split.most_members > 2) errors["2:1:1"] = error({2, 1, 1}, 0);
  const auto restoring_error = [&](const std::vector<int>& from, const std::vector<int>& to) {
    const Setup saver{model, device, most_exact_type(device), 0, from};
    const Setup restorer{model, device, most_exact_type(device), 0, to};
    const Setup plain{reference, device, most_exact_type(device)};
    return error_of(restore(saver, 0, restorer, model.shape().layers / 2, to.empty()).second,
                    restore(plain, 0, plain, 0, false).first);
  };
  errors["saved by 1:3, restored alone"] = restoring_error({1, 3}, {});
  errors["saved by 1:1, restored by 3:1"] = restoring_error({1, 1}, {3, 1});
  return {{"groups", errors}, {"alone", error({}, 0)}};
}

}  // namespace
}  // namespace millrace

int main(int argc, char** argv) {
  try {
    if (argc < 2) throw std::invalid_argument("usage: compare_cuts GGUF [DEVICE [REFERENCE]]");
    using millrace::model::ModelFile;
    const std::string device = argc > 2 ? argv[2] : "cpu";
    const millrace::Json result =
        argc > 3 ? millrace::compare_groups(ModelFile(argv[1]), ModelFile(argv[3]), device)
                 : millrace::compare(ModelFile(argv[1]), device);
    std::cout << result.dump() << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
