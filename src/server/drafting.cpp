#include "server/drafting.h"

#include <atomic>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "import/import.h"
#include "wire/local_workers.h"

namespace millrace::server {
namespace {

// Throws unless 98% of the target's tokens have the same number in the draft model. Models of one family
// often differ in their padding and in a few special tokens.
void require_same_tokens(const model::ModelFile& draft, const model::ModelFile& target) {
  const std::string key = "tokenizer.ggml.tokens";
  const std::vector<std::string_view> own = draft.metadata().texts(key);
  const std::vector<std::string_view> theirs = target.metadata().texts(key);
  const std::size_t common = std::min(own.size(), theirs.size());
  std::size_t same = 0;
  for (std::size_t i = 0; i < common; ++i) same += own[i] == theirs[i] ? 1 : 0;
  if (100 * same >= 98 * theirs.size()) return;
  throw InputError("--draft: {} has another tokenizer than {}: only {} of the {} tokens have the same number",
                   draft.metadata().file(), target.metadata().file(), same, theirs.size());
}

}  // namespace

OpenedDraft open_draft(const ModelSettings& settings, const model::ModelFile& target, int context_tokens) {
  const std::string device = "--device=" + settings.draft_device;
  // A separate worker process checks the device, since merely querying a GPU takes some of its memory.
  if (!wire::run_worker({device, "--check-device"}))
    throw InputError("--draft-device: this machine has no usable '{}'", printable(settings.draft_device));
  const model::ModelFile draft(
      import::prepare_model(settings.draft, model::optional_quantization(settings.draft_quantize)));
  require_same_tokens(draft, target);

  static std::atomic<int> drafters = 0;
  const std::string worker = std::format("drafter-{}", ++drafters);
  const auto library = std::make_shared<const coordinator::Library>(draft);
  const auto spec = std::make_shared<const coordinator::ModelSpec>(
      library->listing(), coordinator::Drafting{worker, target.shape().vocabulary, context_tokens});
  const int threads =
      settings.draft_threads > 0 ? settings.draft_threads : std::clamp(usable_cores() / 2, 1, 4);
  return {spec,
          library,
          {"--name=" + worker, device, std::format("--threads={}", threads),
           std::format("--memory={}B", spec->whole->members[0].device_bytes), "--only-drafts",
           "--beside-coordinator"}};
}

}  // namespace millrace::server
