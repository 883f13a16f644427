#include "import/sentence_modules.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"

namespace millrace::import {
namespace {

using model::Config;
using Pooling = SentenceModules::Pooling;

struct Module {
  std::string kind;  // Such as "Pooling".
  std::string settings_file;
};

std::string class_of(const std::string& python_name) {
  return python_name.substr(python_name.rfind('.') + 1);
}

// The modules that follow the encoder. A copy of a folder that lacks modules.json has them in their usual
// places.
std::vector<Module> modules_in(const fs::path& folder) {
  std::vector<Module> modules;
  if (!fs::exists(folder / "modules.json")) {
    for (Module usual :
         {Module{"Pooling", "1_Pooling/config.json"}, Module{"Dense", "2_Dense/config.json"}}) {
      if (fs::exists(folder / usual.settings_file)) modules.push_back(std::move(usual));
    }
    return modules;
  }
  bool is_first = true;
  for (const Config& listed : Config::listed_in(folder / "modules.json")) {
    const std::string type = listed.text("type");
    const std::string kind = type.starts_with("sentence_transformers.") ? class_of(type) : type;
    if (!std::exchange(is_first, false)) {
      modules.push_back({kind, fs::path(listed.text("path")) / "config.json"});
    } else if (kind != "Transformer" || !listed.text("path", "").empty()) {
      listed.refuse(
          "type", std::format("is the module {}, but the first must be the folder's own Transformer", type));
    }
  }
  return modules;
}

Pooling pooling_of(const Config& module) {
  const std::map<std::string, Pooling> known = {{"mean", Pooling::kMean},
                                                {"mean_tokens", Pooling::kMean},
                                                {"cls", Pooling::kFirst},
                                                {"cls_token", Pooling::kFirst},
                                                {"lasttoken", Pooling::kLast}};
  constexpr std::string_view kPrefix = "pooling_mode_";
  std::vector<std::string> modes = module.texts("pooling_mode");
  for (const std::string& key : modes.empty() ? module.keys() : std::vector<std::string>()) {
    if (key.starts_with(kPrefix) && module.flag(key, false)) modes.push_back(key.substr(kPrefix.size()));
  }
  if (modes.empty()) return Pooling::kMean;
  if (modes.size() > 1 || !known.contains(modes[0]))
    module.refuse("pooling_mode", "must be one of the mean, the first token and the last token");
  return known.at(modes[0]);
}

void require_text(const Config& settings, std::string_view key, const std::string& wanted) {
  if (settings.text(key, wanted) != wanted) settings.refuse(key, std::format("must be \"{}\"", wanted));
}

void read_encoder_settings(const Config& settings, SentenceModules& modules) {
  const bool ranks = modules.pooling == Pooling::kRank;
  require_text(settings, "transformer_task", ranks ? "sequence-classification" : "feature-extraction");
  require_text(settings, "module_output_name", ranks ? "scores" : "token_embeddings");
  require_text(settings.section("modality_config").section("text"), "method_output_name",
               ranks ? "logits" : "last_hidden_state");
  if (settings.has("max_seq_length")) modules.longest_passage = settings.integer("max_seq_length");
  modules.lowers_case = settings.flag("do_lower_case", false);
  const std::set<std::string> understood = {"transformer_task", "module_output_name", "modality_config",
                                            "max_seq_length",   "do_lower_case",      "unpad_inputs"};
  for (const std::string& key : settings.keys()) {
    if (!understood.contains(key) && !settings.is_empty(key)) settings.refuse(key, "is not supported");
  }
}

void read_model_settings(const Config& settings, bool is_normalized, SentenceModules& modules) {
  const bool ranks = modules.pooling == Pooling::kRank;
  require_text(settings, "model_type", ranks ? "CrossEncoder" : "SentenceTransformer");
  if (settings.has("default_prompt_name"))
    modules.prompt = settings.section("prompts").text(settings.text("default_prompt_name"));
  if (ranks && !modules.prompt.empty())
    settings.refuse("default_prompt_name", "is not supported for a reranker");
  if (settings.has("truncate_dim")) modules.dimensions = settings.integer("truncate_dim");
  if (modules.dimensions.value_or(1) < 1) settings.refuse("truncate_dim", "must be at least 1");
  modules.keeps_length = !is_normalized && settings.text("similarity_fn_name", "cosine") != "cosine";
  // A reranker's score is always the sigmoid of its logit, which ranks passages as either of these
  // activations would.
  const std::string activation = class_of(settings.text("activation_fn", "Sigmoid"));
  if (activation != "Sigmoid" && activation != "Identity")
    settings.refuse("activation_fn", "must be Sigmoid or Identity");
}

}  // namespace

std::vector<std::string> sentence_module_files(const fs::path& folder) {
  std::set<std::string> files = {"modules.json", "sentence_bert_config.json",
                                 "config_sentence_transformers.json", "1_Pooling/config.json",
                                 "2_Dense/config.json"};
  for (const Module& module : modules_in(folder)) files.insert(module.settings_file);
  return {files.begin(), files.end()};
}

SentenceModules read_sentence_modules(const fs::path& folder, const Config& encoder) {
  std::optional<Config> pooling;
  bool is_normalized = false;
  for (const Module& module : modules_in(folder)) {
    if (module.kind == "Pooling" && !pooling) {
      pooling.emplace(folder / module.settings_file);
    } else if (module.kind == "Normalize" && pooling) {
      const Config settings = Config::if_present(folder / module.settings_file);
      for (const char* key : {"module_input_name", "module_output_name"})
        require_text(settings, key, "sentence_embedding");
      is_normalized = true;
    } else if (module.kind != "Dropout") {
      throw InputError(
          "{}: the module {} is not supported; after the encoder there may be Pooling and Normalize",
          (folder / module.settings_file).parent_path().string(), module.kind);
    }
  }
  SentenceModules modules;
  if (pooling) {
    modules.pooling = pooling_of(*pooling);
  } else if (std::ranges::count(encoder.texts("architectures"), "BertForSequenceClassification") > 0) {
    modules.pooling = Pooling::kRank;
  } else if (fs::exists(folder / "modules.json")) {
    throw InputError("{} lists no Pooling module, so the model gives no vector for a whole text",
                     (folder / "modules.json").string());
  }
  read_encoder_settings(Config::if_present(folder / "sentence_bert_config.json"), modules);
  read_model_settings(Config::if_present(folder / "config_sentence_transformers.json"), is_normalized,
                      modules);
  if (pooling && !modules.prompt.empty() && !pooling->flag("include_prompt", true))
    pooling->refuse("include_prompt", "must be true for a model with a default prompt");
  return modules;
}

}  // namespace millrace::import
