#include "llama/run_limits.h"

#include <algorithm>

#include "base/log.h"
#include "base/units.h"

namespace millrace::llama {
namespace {

constexpr int kUsualOutputs = 256;
constexpr int kMostGpuTokens = 2048;
constexpr int kLeastGpuTokens = 32;
constexpr int kTokensPerOutput = 4;
// The mask has room for this many keys per token, so further into a sequence a run has fewer tokens.
constexpr int kMostMeanKeys = 48 << 10;
constexpr int kKeyPadding = 256;
// A lane has a list of cells beside its mask, which is as large as the mask for two tokens.
constexpr int kTokensPerList = 2;
constexpr int kBytesPerMaskValue = 4;  // Two bytes for the F16 value, and two more for what the bands add.

RunLimits limits_for(int tokens, const GraphSetup& setup) {
  const int outputs = std::max(kLeastGpuTokens, tokens / kTokensPerOutput);
  const std::int64_t keys = std::min(2 * (setup.settings.context + kKeyPadding), kMostMeanKeys);
  return {tokens, outputs, outputs, setup.reach ? tokens * keys : 0};
}

// The memory for gathered copies of `keys` keys and values of one layer. CUDA converts a quantized copy to
// F16 as well.
std::size_t gathered_bytes(const GraphSetup& setup, int keys) {
  if (!setup.reach || setup.reach == Reach::kListed) return 0;
  const llama_hparams& sizes = setup.model.model().hparams;
  const std::int64_t values = sizes.n_embd_k_gqa_max() + (sizes.is_mla() ? 0 : sizes.n_embd_v_gqa_max());
  const std::size_t converted =
      setup.reach == Reach::kAlwaysGathered ? ggml_row_size(GGML_TYPE_F16, values) : 0;
  return keys * (ggml_row_size(setup.settings.kv_type, values) + converted);
}

// The working memory for runs within `limits`. Both one long sequence and many short ones are measured, since
// models differ in which needs more.
WorkingMemory needed_for(const RunLimits& limits, const GraphSetup& setup, llama_memory_i& cache,
                         const GpuExecutor& executor) {
  WorkingMemory most;
  const int slots = setup.settings.slots;
  // Some other kinds of cache give a sample only of all their sequences.
  const bool is_plain = !plain_caches(*cache.init_full()).empty();
  for (const int sequences :
       is_plain ? std::vector{1, std::min(limits.sequences, slots)} : std::vector{slots}) {
    const WeightlessModel::Sample sample =
        setup.model.sample(cache, sequences, std::max(1, limits.tokens / sequences));
    const llama_ubatch batch = sample.graph->params.ubatch;
    BatchShape shape{static_cast<int>(batch.n_tokens), std::min<int>(limits.outputs, batch.n_tokens)};
    std::fill(std::fill_n(batch.output, shape.outputs, 1), batch.output + batch.n_tokens, 0);
    // Bands with hardly any keys, since masks and copies of keys are added below.
    const Band band{1, shape.tokens, kKeyPadding, 0};
    if (setup.reach) shape.attention.assign(plain_caches(*sample.cache).size(), {{band, band}});
    const WorkingMemory own =
        executor.measure(CutGraph(setup, setup.settings.layers.begin, shape, batch, *sample.cache));
    for (const auto part :
         {&WorkingMemory::device_bytes, &WorkingMemory::host_bytes, &WorkingMemory::result_bytes})
      most.*part = std::max(most.*part, own.*part);
  }
  // Another graph may leave larger gaps between its tensors.
  const auto with_masks = [&](std::size_t bytes) {
    return bytes + bytes / 8 + limits.mask_values * kBytesPerMaskValue;
  };
  const int gathered = std::min(kMostGatheredKeys, limits.tokens * (setup.settings.context + kKeyPadding));
  return {with_masks(most.device_bytes) + gathered_bytes(setup, gathered), with_masks(most.host_bytes),
          most.result_bytes};
}

}  // namespace

std::size_t RunLimits::count_within(std::span<const Row> rows, const GraphSetup& setup) const {
  int used_outputs = 0;
  int used_sequences = 0;
  std::int64_t used_values = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Row& row = rows[i];
    const bool starts = i == 0 || row.slot != rows[i - 1].slot;
    const bool spans_cache = setup.reach == Reach::kGathered && row.position >= kMostGatheredKeys;
    used_outputs += row.logits ? 1 : 0;
    used_sequences += starts ? 1 : 0;
    used_values += std::int64_t{spans_cache ? setup.settings.cells : row.position + kKeyPadding} *
                   (starts ? 1 + kTokensPerList : 1);
    if (std::cmp_equal(i, tokens) || used_outputs > outputs || used_sequences > sequences ||
        (mask_values > 0 && used_values > mask_values) ||
        (!setup.traits.shares_batches && used_sequences > 1))
      return std::max<std::size_t>(i, 1);
  }
  return rows.size();
}

RunLimits usual_limits(const GraphTraits& traits) { return {traits.batch_tokens, kUsualOutputs}; }

// A window's cache has room for one run's tokens, and the plan allows for no more than the usual ones.
int most_gpu_tokens(const GraphTraits& traits) {
  return traits.computes_window ? traits.batch_tokens : kMostGpuTokens;
}

RunLimits reserve_working_memory(const GraphSetup& setup, llama_memory_i& cache, GpuExecutor& executor) {
  const Settings& settings = setup.settings;
  int tokens = most_gpu_tokens(setup.traits);
  while (tokens > kLeastGpuTokens && tokens / 2 >= settings.cells) tokens /= 2;
  WorkingMemory memory = needed_for(limits_for(tokens, setup), setup, cache, executor);
  while (tokens > kLeastGpuTokens && memory.device_bytes > settings.working_bytes)
    memory = needed_for(limits_for(tokens /= 2, setup), setup, cache, executor);
  // The plan allows for these extra copied keys apart from the working memory.
  if (setup.reach == Reach::kAlwaysGathered)
    memory.device_bytes +=
        gathered_bytes(setup, extra_gathered_keys(std::min(settings.context, settings.cells)));
  executor.reserve(memory, setup.model.model().vocab.n_tokens() * sizeof(float));
  log::debug("runs of up to {} tokens have {} of working memory", tokens,
             format_bytes(static_cast<double>(memory.device_bytes)));
  return limits_for(tokens, setup);
}

}  // namespace millrace::llama
