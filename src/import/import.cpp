#include "import/import.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/text.h"
#include "import/bert.h"
#include "import/cache.h"
#include "import/checkpoint.h"
#include "import/disk.h"
#include "import/hub.h"
#include "import/requantize.h"
#include "import/safetensors.h"
#include "import/variant.h"
#include "model/embedding_model.h"
#include "model/gguf.h"

namespace millrace::import {
namespace {

using model::Quantization;
using Wanted = std::optional<Quantization>;

// Raise one of these when importing that kind of model would give other bytes.
constexpr int kLanguageRecipe = 2;
constexpr int kBertRecipe = 3;

// A model on this machine: a GGUF file, or a folder that transformers saved.
struct LocalModel {
  fs::path path;
  bool gguf = false;
};

std::string word_for(Wanted wanted) { return wanted ? std::string(name_of(*wanted)) : ""; }

bool needs_requantizing(const model::Shape& shape, Wanted wanted) {
  return wanted && shape.weight_type != name_of(*wanted);
}

// transformers would apply the adapter, so the base model beside it must not be served in its name.
void refuse_adapter(const std::vector<std::string>& files, const std::string& source) {
  const auto has = [&](std::string_view file) { return std::ranges::count(files, file) > 0; };
  if (!has("adapter_config.json")) return;
  if (has("config.json") && !has("adapter_model.safetensors") && !has("adapter_model.bin")) return;
  throw InputError(
      "{} holds a PEFT adapter, such as a LoRA, which Millrace does not apply. Merge it into its base model "
      "with "
      "merge_and_unload(), and save the result in a folder of its own",
      source);
}

LocalModel checkpoint_in(const fs::path& folder) {
  refuse_adapter(files_under(folder), folder.string());
  return {folder};
}

std::optional<LocalModel> find_local(const std::string& typed, Wanted wanted) {
  std::error_code absent;
  if (!fs::exists(typed, absent)) return std::nullopt;
  fs::path path = fs::absolute(typed);
  if (path.extension() == ".safetensors" || path.filename() == "config.json" ||
      path.filename() == kShardIndex) {
    if (!fs::is_directory(path)) return checkpoint_in(fs::canonical(path.parent_path()));
  }
  if (!fs::is_directory(path)) return LocalModel{path, true};
  path = fs::canonical(path);
  const std::vector<std::string> files = files_under(path);
  const bool has_weights = std::ranges::any_of(files, [](const std::string& file) {
    return file.ends_with(".safetensors") && file.find('/') == std::string::npos;
  });
  const bool has_config = fs::exists(path / "config.json") || fs::exists(path / "adapter_config.json");
  if (has_weights || (has_config && gguf_models(files).empty())) return checkpoint_in(path);
  return LocalModel{path / choose_gguf(files, "", word_for(wanted), path.string()), true};
}

HubName hub_name(const std::string& typed, bool shapes_will_do) {
  const std::optional<HubName> name = parse_hub_name(typed);
  if (name && !lower(name->repository).ends_with(".gguf")) return *name;
  if (model::builtin_shape(typed)) {
    throw InputError(
        "{} is a built-in shape, which has no weights; give a Hugging Face name (owner/repo), a folder or a "
        "GGUF file",
        typed);
  }
  throw InputError(
      "model '{}': there is no such file or folder, and it is not a Hugging Face name (owner/repo){}",
      printable(typed),
      shapes_will_do ? " or a built-in shape: " + join(model::builtin_shape_names(), ", ") : "");
}

// The GGUF file to use, or nothing for the safetensors.
std::optional<std::string> choose_file(const HubRepository& repository, const HubName& name, Wanted wanted) {
  const bool checkpoint =
      repository.has("config.json") && (repository.has("model.safetensors") || repository.has(kShardIndex) ||
                                        gguf_models(repository.files()).empty());
  if ((checkpoint && name.variant.empty()) || gguf_models(repository.files()).empty())
    refuse_adapter(repository.files(), name.repository);
  if (checkpoint && name.variant.empty()) return std::nullopt;
  return choose_gguf(repository.files(), name.variant, word_for(wanted), name.repository);
}

bool is_downloaded(const HubRepository& repository, const std::string& gguf) {
  return std::ranges::all_of(model::split_names(gguf),
                             std::bind_front(&HubRepository::is_cached, &repository));
}

// Keeps only the files that exist and that the import will read. Other programs may add the rest to Hugging
// Face's cache at any time, which must not outdate an import that is being served.
std::vector<std::string> files_read(std::vector<std::string> files,
                                    const std::function<bool(const std::string&)>& has) {
  std::erase_if(files, [&](const std::string& file) {
    const bool superseded = file == "tokenizer.model" || file.starts_with("vocab.") || file == "merges.txt";
    return !has(file) || (superseded && has("tokenizer.json"));
  });
  return files;
}

void fetch_checkpoint(const HubRepository& repository, const HubName& name) {
  const auto has = [&](const std::string& file) { return repository.has(file); };
  std::vector<std::string> files = checkpoint_side_files();
  files.emplace_back(kShardIndex);
  repository.fetch(files_read(files, has));
  if (is_bert(repository.snapshot())) {
    repository.fetch(files_read({"modules.json"}, has));
    repository.fetch(files_read(bert_side_files(repository.snapshot()), has));
  } else {
    // Refuses a bad model before any weight is downloaded.
    importable_hyperparameters(repository.snapshot());
  }
  if (repository.has(kShardIndex) && !repository.has("model.safetensors")) {
    return repository.fetch(shard_names(repository.snapshot() / kShardIndex));
  }
  if (repository.has("pytorch_model.bin") && !repository.has("model.safetensors")) {
    throw InputError("{} has only PyTorch weights; Millrace reads safetensors and GGUF", name.repository);
  }
  repository.fetch({"model.safetensors"});
}

fs::path prepare_gguf(const fs::path& path, Wanted wanted) {
  if (model::embedding_kind(path)) return path;
  const model::ModelFile file(path);
  if (!needs_requantizing(file.shape(), wanted)) return path;
  return cached_import(
      std::format("{}-{}", path.stem().string(), name_of(*wanted)), kLanguageRecipe, file.files(),
      [&](const fs::path& target) { write_gguf(requantize(file, *wanted), *wanted, target); });
}

fs::path prepare_checkpoint(const fs::path& folder, const std::string& name, Wanted wanted) {
  const Quantization quantization = wanted.value_or(Quantization::kF16);
  const bool bert = is_bert(folder);
  if (!bert) importable_hyperparameters(folder);
  std::vector<fs::path> sources = weight_files(folder);
  const auto has = [&](const std::string& file) { return fs::exists(folder / file); };
  for (const std::string& file : files_read(bert ? bert_side_files(folder) : checkpoint_side_files(), has))
    sources.push_back(folder / file);
  return cached_import(std::format("{}-{}", name, name_of(quantization)),
                       bert ? kBertRecipe : kLanguageRecipe, sources, [&](const fs::path& target) {
                         write_gguf((bert ? convert_bert : convert_checkpoint)(folder, name, quantization),
                                    quantization, target);
                       });
}

model::Shape requantized(model::Shape shape, Wanted wanted) {
  return needs_requantizing(shape, wanted) ? quantized(std::move(shape), *wanted) : shape;
}

}  // namespace

fs::path prepare_model(const std::string& model, Wanted quantization) {
  if (const std::optional<LocalModel> local = find_local(model, quantization)) {
    if (local->gguf) return prepare_gguf(local->path, quantization);
    return prepare_checkpoint(local->path, local->path.filename(), quantization);
  }
  const HubName name = hub_name(model, false);
  const HubRepository repository(name);
  if (const std::optional<std::string> gguf = choose_file(repository, name, quantization)) {
    repository.fetch(model::split_names(*gguf));
    return prepare_gguf(repository.snapshot() / *gguf, quantization);
  }
  fetch_checkpoint(repository, name);
  return prepare_checkpoint(repository.snapshot(), name.repository, quantization);
}

std::optional<RemoteModel> find_remote(const std::string& model, Wanted quantization) {
  if (find_local(model, quantization)) return std::nullopt;
  const HubName name = hub_name(model, false);
  const HubRepository repository(name);
  const std::optional<std::string> gguf = choose_file(repository, name, quantization);
  if (!gguf || is_downloaded(repository, *gguf)) return std::nullopt;
  const std::string first = model::split_names(*gguf).front();
  if (model::embedding_kind(model::read_gguf_header(open_remote_file(repository, first)).metadata))
    return std::nullopt;
  RemoteModel remote = open_remote(repository, first);
  if (needs_requantizing(remote.file.shape(), quantization)) return std::nullopt;
  return remote;
}

model::Shape find_shape(const std::string& model, Wanted quantization) {
  const Quantization imported_as = quantization.value_or(Quantization::kF16);
  if (const std::optional<LocalModel> local = find_local(model, quantization)) {
    if (local->gguf) return requantized(model::ModelFile(local->path).shape(), quantization);
    return shape_of(model::read_hyperparameters(local->path / "config.json"), imported_as);
  }
  if (std::optional<model::Shape> shape = model::builtin_shape(model, quantization)) return *shape;
  const HubName name = hub_name(model, true);
  const HubRepository repository(name);
  if (const std::optional<std::string> gguf = choose_file(repository, name, quantization)) {
    const model::ModelFile file = is_downloaded(repository, *gguf)
                                      ? model::ModelFile(repository.snapshot() / *gguf)
                                      : open_remote(repository, *gguf).file;
    return requantized(file.shape(), quantization);
  }
  repository.fetch({"config.json"});
  model::Shape shape =
      shape_of(model::read_hyperparameters(repository.snapshot() / "config.json"), imported_as);
  shape.name = name.repository;
  return shape;
}

}  // namespace millrace::import
