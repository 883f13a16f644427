#include <algorithm>
#include <format>
#include <unordered_map>

#include "base/text.h"
#include "import/vocabulary.h"
#include "model/config.h"

namespace millrace::import {
namespace {

using model::Config;

constexpr std::string_view kSpaceMark = "\xe2\x96\x81";  // U+2581, SentencePiece's space.

// The patterns that libllama has a splitter for. Some names also make it take whole words from the vocabulary
// before merging.
struct Splitter {
  std::string_view name;
  std::string_view pattern;
  bool whole_words_first;
};

constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekkenPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr Splitter kSplitters[] = {
    {"gpt-2", "<words>", false},         {"smollm", "<digits><words>", false},
    {"llama-bpe", kLlama3Pattern, true}, {"smaug-bpe", kLlama3Pattern, false},
    {"qwen2", kQwen2Pattern, false},     {"tekken", kTekkenPattern, true},
};

// A stage of the tokenizer is one step, or a "Sequence" of them under `list_key`.
std::vector<Config> steps_of(const Config& root, std::string_view stage, std::string_view list_key) {
  if (!root.has(stage)) return {};
  const Config step = root.section(stage);
  return step.text("type") == "Sequence" ? step.sections(list_key) : std::vector{step};
}

[[noreturn]] void refuse_step(const Config& step) {
  step.refuse("type", std::format("'{}' is not supported with these settings", step.text("type")));
}

void read_byte_level(const Config& root, Vocabulary& vocabulary) {
  for (const Config& step : steps_of(root, "normalizer", "normalizers")) {
    if (step.text("type") != "NFC") refuse_step(step);
    vocabulary.nfc = true;
  }
  std::string pattern;
  for (const Config& step : steps_of(root, "pre_tokenizer", "pretokenizers")) {
    const std::string type = step.text("type");
    if (type == "ByteLevel") {
      if (step.flag("add_prefix_space", false))
        step.refuse("add_prefix_space", "is true, which is not supported");
      if (step.flag("use_regex", true)) pattern += "<words>";
    } else if (type == "Digits" && step.flag("individual_digits", false)) {
      pattern += "<digits>";
    } else if (type == "Split" &&
               step.text("behavior") == (step.flag("invert", false) ? "Removed" : "Isolated")) {
      pattern += step.section("pattern").text("Regex");
    } else {
      refuse_step(step);
    }
  }
  const bool whole_words_first = root.section("model").flag("ignore_merges", false);
  for (const Splitter& splitter : kSplitters) {
    if (splitter.pattern != pattern) continue;
    // Merging reaches every whole word in a vocabulary that training built, so a splitter will do even if its
    // `whole_words_first` differs.
    if (vocabulary.pre_tokenizer.empty() || splitter.whole_words_first == whole_words_first) {
      vocabulary.pre_tokenizer = splitter.name;
    }
  }
  if (vocabulary.pre_tokenizer.empty()) {
    root.refuse("pre_tokenizer", "splits text by a pattern that is not supported; use a GGUF of this model");
  }
}

void read_sentencepiece_style(const Config& root, Vocabulary& vocabulary) {
  for (const Config& step : steps_of(root, "normalizer", "normalizers")) {
    const std::string type = step.text("type");
    if (type == "Prepend" && step.text("prepend") == kSpaceMark) {
      vocabulary.space_prefix = "every";
    } else if (type != "Replace" || step.section("pattern").text("String", "") != " " ||
               step.text("content") != kSpaceMark) {
      refuse_step(step);
    }
  }
  for (const Config& step : steps_of(root, "pre_tokenizer", "pretokenizers")) {
    if (step.text("type") != "Metaspace" || step.text("replacement") != kSpaceMark) refuse_step(step);
    const std::string scheme =
        step.text("prepend_scheme", step.flag("add_prefix_space", true) ? "always" : "never");
    if (vocabulary.space_prefix.empty() && scheme != "never")
      vocabulary.space_prefix = scheme == "first" ? "first" : "always";
  }

  // libllama joins the neighbours that make the piece with the best score, so earlier merges score higher.
  std::unordered_map<std::string, float> scores;
  for (std::string& merge : vocabulary.merges) {
    std::erase(merge, ' ');
    scores.try_emplace(std::move(merge), -static_cast<float>(scores.size()));
  }
  vocabulary.merges.clear();
  const std::string unknown = root.section("model").text("unk_token", "");
  for (auto& [id, piece] : vocabulary.pieces) {
    const auto found = scores.find(piece.text);
    piece.score = found != scores.end() ? found->second : -1e9F;
    if (piece.text == unknown) piece.type = TokenType::kUnknown;
  }
}

void read_template(const Config& root, Vocabulary& vocabulary) {
  vocabulary.add_bos = false;
  for (const Config& step : steps_of(root, "post_processor", "processors")) {
    const std::vector<Config> items = step.sections("single");
    if (items.empty() || !items.front().has("SpecialToken")) continue;
    vocabulary.add_bos = true;
    vocabulary.bos = items.front().section("SpecialToken").text("id");
  }
}

void read_pieces(const Config& ids, Vocabulary& vocabulary) {
  for (const std::string& text : ids.keys()) {
    if (!vocabulary.pieces.try_emplace(ids.integer(text), Piece{text}).second)
      ids.refuse(text, "has another token's id");
  }
}

}  // namespace

Vocabulary read_tokenizer_json(const fs::path& path) {
  const Config root(path);
  const Config bpe = root.section("model");
  if (const std::string type = bpe.text("type", "BPE"); type != "BPE") {
    bpe.refuse("type", std::format("'{}' is not supported; BPE is", type));
  }
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!bpe.text(key, "").empty()) bpe.refuse(key, "is not supported");
  }
  Vocabulary vocabulary{.file = root.file(), .merges = bpe.pairs("merges")};
  read_pieces(bpe.section("vocab"), vocabulary);
  for (const Config& added : root.sections("added_tokens")) {
    vocabulary.pieces[added.integer("id")] = {
        .text = added.text("content"),
        .type = added.flag("special", false) ? TokenType::kControl : TokenType::kUserDefined,
        .strips_left = added.flag("lstrip", false),
        .strips_right = added.flag("rstrip", false)};
  }
  const bool byte_level =
      std::ranges::any_of(steps_of(root, "pre_tokenizer", "pretokenizers"),
                          [](const Config& step) { return step.text("type") == "ByteLevel"; });
  byte_level ? read_byte_level(root, vocabulary) : read_sentencepiece_style(root, vocabulary);
  read_template(root, vocabulary);
  return vocabulary;
}

Vocabulary read_vocab_and_merges(const fs::path& folder, std::string pre_tokenizer) {
  const Config ids(folder / "vocab.json");
  Vocabulary vocabulary{
      .file = ids.file(), .nfc = pre_tokenizer == "qwen2", .pre_tokenizer = std::move(pre_tokenizer)};
  read_pieces(ids, vocabulary);
  const std::string merges = read_text(folder / "merges.txt");
  for (const std::string_view line : split(merges, '\n')) {
    if (!trim(line).empty() && !line.starts_with("#version")) vocabulary.merges.emplace_back(trim(line));
  }
  return vocabulary;
}

}  // namespace millrace::import
