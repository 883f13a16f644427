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
  bool is_marker = false;  // It gives a conversation its structure, as every control token does.
  bool strips_left = false;
  bool strips_right = false;
};

class AddedTokens {
 public:
  enum class Shield { kControlTokens, kMarkers };

  explicit AddedTokens(std::vector<AddedToken> tokens = {});
  AddedTokens(const AddedTokens&) = delete;
  AddedTokens& operator=(AddedTokens&&) = default;

  [[nodiscard]] const std::vector<AddedToken>& all() const { return tokens_; }
  [[nodiscard]] const AddedToken* find(std::string_view spelling) const;
  [[nodiscard]] const AddedToken* at_start_of(std::string_view text) const;  // The longest, or null.

  // `text` with a noncharacter put into each such token's spelling, so that neither a template nor split()
  // finds it.
  [[nodiscard]] std::string shielded(std::string_view text, Shield shield) const;

  // Calls `on_text` and `on_token` for the parts of `text` in order, until one returns false. `continues` is
  // set for text that directly follows other text. If `text` has been shielded, that is undone.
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
  std::bitset<1 << 16> openings_;  // By the first two bytes.
};

}  // namespace millrace::text
