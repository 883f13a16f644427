#pragma once

#include <bitset>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/types.h"

namespace millrace::text {

// A token that is found in text by its spelling, before the rest is cut into tokens.
struct AddedToken {
  std::string spelling;
  Token token = 0;
  bool is_control = false;
  // A marker is a token that gives a conversation its structure, such as <think>. Every control token is one.
  bool is_marker = false;
  bool strips_left = false;
  bool strips_right = false;
};

// Finds a vocabulary's added tokens in text, and can shield text so that their spellings stay ordinary text.
class AddedTokens {
 public:
  // Which tokens shielded() hides: only control tokens, or all markers.
  enum class Shield { kControlTokens, kMarkers };

  explicit AddedTokens(std::vector<AddedToken> tokens = {});
  AddedTokens(const AddedTokens&) = delete;
  AddedTokens& operator=(AddedTokens&&) = default;

  [[nodiscard]] const std::vector<AddedToken>& all() const { return tokens_; }
  [[nodiscard]] const AddedToken* find(std::string_view spelling) const;
  // Returns the longest added token that `text` starts with, or null.
  [[nodiscard]] const AddedToken* at_start_of(std::string_view text) const;

  // Returns `text` with a noncharacter put into the spelling of each token of the kind that `shield` names,
  // so that neither a template nor split() finds the token.
  [[nodiscard]] std::string shielded(std::string_view text, Shield shield) const;

  // Calls `on_text` and `on_token` for the parts of `text` in order, until a call returns false. `continues`
  // is set for text that directly follows other text. If `was_shielded`, the noncharacters that shielded()
  // inserted are removed.
  void split(std::string_view text, bool was_shielded,
             const std::function<bool(std::string_view, bool continues)>& on_text,
             const std::function<bool(const AddedToken&)>& on_token) const;

 private:
  // Calls `visit` for each token that `text` starts with, the longest first, until it returns true.
  template <typename Visit>
  void match(std::string_view text, const Visit& visit) const;

  std::vector<AddedToken> tokens_;
  std::unordered_map<std::string_view, const AddedToken*> by_spelling_;
  std::set<std::size_t, std::greater<>> lengths_;
  // A bit for each pair of bytes, set if some token's spelling starts with it.
  std::bitset<1 << 16> openings_;
};

}  // namespace millrace::text
