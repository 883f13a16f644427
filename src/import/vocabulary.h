#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

// A tokenizer, in the terms that libllama runs it in, from each of the files that checkpoints come with.
// Each reader throws InputError for a tokenizer that libllama would run differently.
namespace millrace::import {

// Numbered as in both GGUF and SentencePiece.
enum class TokenType : std::int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

struct Piece {
  std::string text;
  float score = 0;
  TokenType type = TokenType::kNormal;
  bool strips_left = false;  // An added token that takes the white space beside it.
  bool strips_right = false;
};

struct Vocabulary {
  std::string file;
  std::map<int, Piece> pieces;     // By token id.
  std::optional<std::string> bos;  // The token that the tokenizer's own template starts a text with.
  std::optional<bool> add_bos;     // Empty where only tokenizer_config.json can tell.
  bool nfc = false;                // Text is put into Unicode's composed form first.

  // Byte-level BPE.
  std::string pre_tokenizer;  // libllama's name for the pattern that splits text. Empty for SentencePiece.
  std::vector<std::string> merges;

  // SentencePiece. A space goes before "every" run of text; or only before a run that has none, and that is
  // the "first" one or, with "always", any. Empty for no space.
  std::string space_prefix;
};

Vocabulary read_tokenizer_json(const fs::path& path);
Vocabulary read_sentencepiece(const fs::path& path);
Vocabulary read_vocab_and_merges(const fs::path& folder, std::string pre_tokenizer);

}  // namespace millrace::import
