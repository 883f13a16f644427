#include <cstring>

#include "base/error.h"
#include "import/vocabulary.h"
#include "model/input_file.h"

// tokenizer.model is a protocol buffer (SentencePiece's ModelProto), of which only seven fields matter here.
namespace millrace::import {
namespace {

struct Field {
  std::uint64_t number = 0;
  std::uint64_t integer = 0;
  std::string_view bytes;
};

std::vector<Field> fields_of(std::string_view message, const std::string& file) {
  const auto corrupt = [&] {
    return InputError("{} is truncated, corrupt or not a SentencePiece model", file);
  };
  const auto take = [&](std::uint64_t count) {
    if (count > message.size()) throw corrupt();
    const std::string_view bytes = message.substr(0, count);
    message.remove_prefix(count);
    return bytes;
  };
  const auto varint = [&] {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<unsigned char>(take(1)[0]);
      value |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    throw corrupt();
  };
  std::vector<Field> fields;
  while (!message.empty()) {
    const std::uint64_t tag = varint();
    Field& field = fields.emplace_back(Field{.number = tag >> 3});
    switch (tag & 7) {
      case 0:
        field.integer = varint();
        break;
      case 1:
        field.bytes = take(8);
        break;
      case 2:
        field.bytes = take(varint());
        break;
      case 5:
        field.bytes = take(4);
        break;
      default:
        throw corrupt();
    }
  }
  return fields;
}

Piece read_piece(std::string_view message, const std::string& file) {
  Piece piece;
  for (const Field& field : fields_of(message, file)) {
    if (field.number == 1) piece.text = field.bytes;
    if (field.number == 2 && field.bytes.size() == sizeof piece.score)
      std::memcpy(&piece.score, field.bytes.data(), sizeof piece.score);
    if (field.number == 3 && field.integer >= 1 && field.integer <= 6)
      piece.type = static_cast<TokenType>(field.integer);
  }
  return piece;
}

}  // namespace

Vocabulary read_sentencepiece(const fs::path& path) {
  const model::InputFile file(path);
  if (file.size() > 64'000'000) throw InputError("{} is larger than the limit of 64 MB", file.name());
  std::string bytes(file.size(), '\0');
  file.read(0, bytes);

  Vocabulary vocabulary{.file = file.name(), .space_prefix = "every"};
  bool bpe = false;
  for (const Field& field : fields_of(bytes, vocabulary.file)) {
    if (field.number == 1) {
      vocabulary.pieces.emplace(static_cast<int>(vocabulary.pieces.size()),
                                read_piece(field.bytes, vocabulary.file));
    }
    if (field.number != 2 && field.number != 3) continue;
    for (const Field& setting : fields_of(field.bytes, vocabulary.file)) {
      // Whether these are the trainer's settings, and not the normalizer's.
      const bool trainer = field.number == 2;
      if (trainer && setting.number == 3) bpe = setting.integer == 2;
      if (!trainer && setting.number == 3 && setting.integer == 0) vocabulary.space_prefix.clear();
      if (!trainer && setting.number == 2 && !setting.bytes.empty()) {
        throw InputError("{} normalizes text, which is not supported", file.name());
      }
    }
  }
  if (!bpe)
    throw InputError("{} is not a BPE model, the only kind of SentencePiece that is supported", file.name());
  return vocabulary;
}

}  // namespace millrace::import
