#include "model/family.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "model/config.h"

namespace millrace::model {
namespace {

[[noreturn]] void ask_for_gguf(const Config& config, std::string_view cause) {
  throw InputError(
      "{}: {}, so this model needs a GGUF. Name a .gguf file, or a repository of them and a quantization, as "
      "in owner/model-GGUF:Q4_K_M",
      config.file(), cause);
}

}  // namespace

const Family& family_named(std::string_view name) {
  const auto found = std::ranges::find(families(), name, &Family::name);
  MILLRACE_CHECK(found != families().end());
  return *found;
}

const Family& family_of(const Config& config) {
  const std::vector<std::string> architectures = config.texts("architectures");
  const std::string name = architectures.empty() ? config.text("model_type") : architectures.front();
  for (const Family& family : families()) {
    if (std::ranges::count(architectures.empty() ? family.model_types : family.architectures, name) > 0) {
      return family;
    }
  }
  std::vector<std::string> known;
  for (const Family& family : families()) known.emplace_back(family.name);
  ask_for_gguf(config, std::format("safetensors are imported only for the families {}, and not for '{}'",
                                   join(known, ", "), printable(name.substr(0, 80))));
}

void require_unquantized(const Config& config) {
  if (!config.has("quantization_config")) return;
  const std::string method = config.section("quantization_config").text("quant_method", "an unnamed method");
  ask_for_gguf(config, std::format("its weights are quantized with {}, which cannot be imported",
                                   printable(method.substr(0, 80))));
}

}  // namespace millrace::model
