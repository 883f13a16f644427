#include "model/tokenizer_check.h"

#include <format>
#include <tuple>
#include <unordered_set>

namespace millrace::model {

void check_tokenizer(const Metadata& metadata, int vocabulary) {
  const std::string prefix = "tokenizer.ggml.";
  if (!metadata.has(prefix + "tokens")) return;
  const auto one_for_each_token = [&](const char* name, ValueType type) {
    if (!metadata.has(prefix + name)) return;
    const std::uint64_t count = metadata.value(prefix + name, type, true).count;
    if (count == static_cast<std::uint64_t>(vocabulary)) return;
    metadata.refuse(prefix + name, std::format("has {} items, but there are {} tokens", count, vocabulary));
  };
  one_for_each_token("scores", ValueType::kF32);
  one_for_each_token("token_type", ValueType::kI32);
  if (metadata.has(prefix + "merges"))
    std::ignore = metadata.value(prefix + "merges", ValueType::kText, true);

  std::unordered_set<std::string_view> seen;
  for (std::string_view token : metadata.texts(prefix + "tokens")) {
    token = token.substr(0, token.find('\0'));  // libllama reads C strings.
    if (token.empty() || seen.insert(token).second) continue;
    metadata.refuse(prefix + "tokens", std::format("holds '{}' twice", token));
  }
}

}  // namespace millrace::model
