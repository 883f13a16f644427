#include "text/added_tokens.h"

#include <cctype>
#include <map>

#include "base/budget.h"

namespace millrace::text {
namespace {

// These Unicode noncharacters are escapes: the character after one is ordinary text, and starts no added
// token. kDivide also splits the text at that place, because llama.cpp's tokenizer would otherwise find an
// added token that is not a control token by itself.
constexpr std::string_view kJoin = "\ufdd0";
constexpr std::string_view kDivide = "\ufdd1";

bool is_inside_character(char byte) { return (byte & 0xC0) == 0x80; }
bool starts_with_escape(std::string_view text) {
  return text.starts_with(kJoin) || text.starts_with(kDivide);
}
bool is_blank(char byte) { return std::isspace(static_cast<unsigned char>(byte)) != 0; }

std::size_t opening_of(char first, char second) {
  return static_cast<unsigned char>(first) * 256 + static_cast<unsigned char>(second);
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  for (const AddedToken& added : tokens_) {
    const std::string& text = added.spelling;
    by_spelling_.emplace(text, &added);
    lengths_.insert(text.size());
    for (int second = 0; second < (text.size() == 1 ? 256 : 1); ++second)
      openings_.set(opening_of(text[0], text.size() == 1 ? static_cast<char>(second) : text[1]));
  }
}

const AddedToken* AddedTokens::find(std::string_view spelling) const {
  const auto found = by_spelling_.find(spelling);
  return found == by_spelling_.end() ? nullptr : found->second;
}

template <typename Visit>
void AddedTokens::match(std::string_view text, const Visit& visit) const {
  if (!openings_[opening_of(text[0], text.size() > 1 ? text[1] : '\0')]) return;
  Budget::check();
  for (auto length = lengths_.lower_bound(text.size()); length != lengths_.end(); ++length) {
    if (const AddedToken* added = find(text.substr(0, *length)); added != nullptr && visit(*added)) return;
  }
}

const AddedToken* AddedTokens::at_start_of(std::string_view text) const {
  const AddedToken* found = nullptr;
  match(text, [&](const AddedToken& added) {
    found = &added;
    return true;
  });
  return found;
}

std::string AddedTokens::shielded(std::string_view text, Shield shield) const {
  // The escapes that are still to be inserted, by their offsets in `text`.
  std::map<std::size_t, std::string_view> escapes;
  std::string safe;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (starts_with_escape(text.substr(at))) escapes.emplace(at, kJoin);
    match(text.substr(at), [&](const AddedToken& added) {
      if (!(shield == Shield::kMarkers ? added.is_marker : added.is_control)) return false;
      std::size_t last = at + added.spelling.size() - 1;
      while (last > at && is_inside_character(text[last])) --last;
      if (!added.is_control || !escapes.contains(last)) escapes[last] = added.is_control ? kJoin : kDivide;
      return false;
    });
    if (!escapes.empty() && escapes.begin()->first == at) safe += escapes.extract(escapes.begin()).mapped();
    safe += text[at];
  }
  return safe;
}

void AddedTokens::split(std::string_view text, bool was_shielded,
                        const std::function<bool(std::string_view, bool)>& on_text,
                        const std::function<bool(const AddedToken&)>& on_token) const {
  std::string run;
  bool continues = false;
  const auto end_run = [&](bool more_text_follows) {
    const bool goes_on = run.empty() || on_text(run, continues);
    continues = more_text_follows && (continues || !run.empty());
    run.clear();
    return goes_on;
  };
  while (!text.empty()) {
    const AddedToken* found = nullptr;
    if (was_shielded && starts_with_escape(text)) {
      if (text.starts_with(kDivide) && !end_run(true)) return;
      text.remove_prefix(kJoin.size());
      if (text.empty()) break;
    } else {
      found = at_start_of(text);
    }
    if (found == nullptr) {
      run += text.front();
      text.remove_prefix(1);
      continue;
    }
    while (found->strips_left && !run.empty() && is_blank(run.back())) run.pop_back();
    if (!end_run(false) || !on_token(*found)) return;
    text.remove_prefix(found->spelling.size());
    while (found->strips_right && !text.empty() && is_blank(text.front())) text.remove_prefix(1);
  }
  end_run(false);
}

}  // namespace millrace::text
