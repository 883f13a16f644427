#include "import/variant.h"

#include <algorithm>
#include <map>
#include <regex>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "model/gguf.h"

namespace millrace::import {
namespace {

// Whether the file's name has `word` as a whole word: F16 is not a word of BF16, nor Q4_K of Q4_K_M.
bool has_word(const std::string& file, const std::string& word) {
  const std::string text = '/' + lower(file) + '/';
  for (std::size_t at = text.find(word, 1); at != std::string::npos; at = text.find(word, at + 1)) {
    const char after = text[at + word.size()];
    if (std::isalnum(static_cast<unsigned char>(text[at - 1])) == 0 &&
        (after == '.' || after == '-' || after == '/'))
      return true;
  }
  return false;
}

// The model whose name has `word`, or empty. If several do, the shortest name wins: the plain Q4_K_M, not
// UD-Q4_K_M.
std::string with_word(const std::vector<std::string>& models, const std::string& word) {
  std::string best;
  if (word.empty()) return best;
  for (const std::string& file : models) {
    if (has_word(file, lower(word)) && (best.empty() || file.size() < best.size())) best = file;
  }
  return best;
}

// Whether the file's name, such as m-Q4_K_M.gguf, gives fewer bits than the type `wanted` has.
bool names_a_rounded_type(const std::string& file, const std::string& wanted) {
  static const std::regex kBits(R"((?:^|[^a-z0-9])(?:i?q|tq|mxfp)([1-8])[_.-])");
  std::smatch bits;
  const std::string name = lower(file);
  return std::regex_search(name, bits, kBits) && (wanted[0] == 'f' || bits.str(1)[0] < wanted[1]);
}

// Projectors, importance matrices, draft heads and adapters are published beside a model. Some words are also
// in the names of whole models, into which such a part has been merged.
enum class FileRole { kModel, kPerhapsCompanion, kCompanion };

FileRole likeness_of(const std::string& name) {
  static const std::regex kCompanion(R"(mmproj|imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)[-_.])");
  static const std::regex kPerhaps(R"((^|[^a-z])(lora|adapter|mtp|eagle3|dflash|dspark)[^a-z])");
  if (std::regex_search(name, kCompanion)) return FileRole::kCompanion;
  return std::regex_search(name, kPerhaps) ? FileRole::kPerhapsCompanion : FileRole::kModel;
}

}  // namespace

std::vector<std::string> gguf_models(const std::vector<std::string>& files) {
  std::map<FileRole, std::vector<std::string>> ranked;
  for (const std::string& file : files) {
    const std::string name = lower(fs::path(file).filename().string());
    if (name.ends_with(".gguf") && !name.starts_with('.') && model::split_names(file).front() == file)
      ranked[likeness_of(name)].push_back(file);
  }
  return ranked.empty() ? std::vector<std::string>() : ranked.begin()->second;
}

std::string choose_gguf(const std::vector<std::string>& files, const std::string& variant,
                        const std::string& preferred, const std::string& source) {
  const std::vector<std::string> models = gguf_models(files);
  if (models.empty() && variant.empty()) {
    throw InputError("{} holds no model: it has neither config.json with safetensors nor a GGUF file",
                     source);
  }
  if (models.empty())
    throw InputError("{} has no GGUF file to pick with :{}; to quantize its weights, use --quantize", source,
                     variant);
  if (variant.empty() && models.size() == 1 &&
      (preferred.empty() || !names_a_rounded_type(models.front(), preferred)))
    return models.front();
  // A file is converted only to a type that is no more exact than its own.
  std::vector<std::string> words = {"F32", "F16", "BF16", "Q8_0", "Q4_0"};
  const auto own = std::ranges::find(words, lower(preferred), lower);
  words = own == words.end() ? std::vector<std::string>{"Q4_K_M", "Q8_0"}
                             : std::vector(std::make_reverse_iterator(own + 1), words.rend());
  if (lower(preferred) == "f16") words.insert(words.begin() + 1, "BF16");
  if (lower(preferred) == "f32") words.insert(words.end(), {"BF16", "F16"});
  for (const std::string& word : variant.empty() ? words : std::vector{variant}) {
    if (std::string file = with_word(models, word); !file.empty()) return file;
  }
  // Any file can be had by its whole name.
  for (const std::string& file : files) {
    if (file.ends_with(".gguf") && (file == variant || file == variant + ".gguf")) return file;
  }
  throw InputError("{} has {}; name one of: {}", source,
                   variant.empty() && preferred.empty()
                       ? "several GGUF files"
                       : std::format("no {} file", variant.empty() ? preferred : variant),
                   printable(join(models, ", ")));
}

}  // namespace millrace::import
