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
  bool strips_left = false;  // Whether this is an added token that takes the white space on its left.
  bool strips_right = false;
};

struct Vocabulary {
  std::string file;
  std::map<int, Piece> pieces;     // By token id.
  std::optional<std::string> bos;  // The token that the tokenizer's own template starts a text with.
  // Whether a text starts with the BOS token. Empty where only tokenizer_config.json can tell.
  std::optional<bool> add_bos;
  bool nfc = false;  // Text is put into Unicode's composed form first.

  // Byte-level BPE.
  std::string pre_tokenizer;  // libllama's name for the pattern that splits text. Empty for SentencePiece.
  std::vector<std::string> merges;

  // Where SentencePiece adds a leading space. "every": before every run of text. "first": before the first
  // run, if it has none. "always": before any run that has none. Empty: nowhere.
  std::string space_prefix;
};

Vocabulary read_tokenizer_json(const fs::path& path);
Vocabulary read_sentencepiece(const fs::path& path);
Vocabulary read_vocab_and_merges(const fs::path& folder, std::string pre_tokenizer);

}  // namespace millrace::import
