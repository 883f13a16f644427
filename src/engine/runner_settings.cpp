#include "engine/runner_settings.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"
#include "engine/cpu/choice.h"
#include "engine/cpu/rewriter.h"
#include "engine/devices.h"

namespace millrace::engine {
namespace {

const llama::GraphRewriter* chosen_rewriter() {
  static std::mutex mutex;
  static std::map<const cpu::Kernels*, cpu::KernelRewriter> rewriters;
  const cpu::Kernels* kernels = cpu::chosen_kernels();
  const std::lock_guard lock(mutex);
  return kernels == nullptr ? nullptr : &rewriters.try_emplace(kernels, *kernels).first->second;
}

}  // namespace

llama::Settings runner_settings(const model::Shape& shape, const Options& options) {
  const LayerRange layers = options.layers;
  if (layers.empty() || layers.begin < 0 || layers.end > shape.layers)
    throw InputError("[{}, {}] is not a range of the model's {} layers", layers.begin, layers.end,
                     shape.layers);
  for (const int cut : {layers.begin, layers.end}) {
    if (cut < shape.layers && !shape.traits.layers[cut].forbidden.empty())
      throw InputError("the model cannot be cut before layer {}: {}", cut,
                       shape.traits.layers[cut].forbidden);
  }
  if (options.threads < 1 || options.threads > GGML_MAX_N_THREADS)
    throw InputError("an engine takes 1 to {} threads, not {}", GGML_MAX_N_THREADS, options.threads);
  const Device device = find_device(options.device);
  if (device.handles.size() > 1 && !shape.traits.spans_gpus) {
    throw InputError(
        "llama.cpp cannot share the layers of a {} model among GPUs; leave --device out, and each GPU holds "
        "layers of its own",
        shape.traits.architecture);
  }
  const int context = options.context > 0 ? std::min(options.context, shape.context) : shape.context;
  const std::int64_t cells =
      std::min(std::int64_t{options.kv_blocks} * kKvBlockTokens, std::int64_t{options.sequences} * context);
  const bool runs_mtp =
      options.mtp && shape.traits.has_mtp && layers.end == shape.layers && options.group == nullptr;
  return {.layers = layers,
          .gpus = device.gpu ? device.handles : std::vector<ggml_backend_dev_t>(),
          .host_expert_layers = options.host_expert_layers,
          .expert_cache_bytes = options.expert_cache_bytes,
          .working_bytes = device.gpu ? options.working_bytes : 0,
          .threads = options.threads,
          // llama.cpp's cache of experts takes them only in ggml's own layout.
          .rewriter = options.expert_cache_bytes > 0 ? nullptr : chosen_rewriter(),
          .kv_type = static_cast<ggml_type>(stored_kv_type(options.kv_type, shape)),
          .context = context,
          .cells = static_cast<int>(std::min<std::int64_t>(cells, 1 << 30)),
          .slots = options.sequences,
          .group = options.group,
          .rope_context = options.rope_context,
          .mtp_states = runs_mtp ? max_batch_tokens(shape, device.gpu) : 0};
}

}  // namespace millrace::engine
