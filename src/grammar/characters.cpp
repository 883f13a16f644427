#include "grammar/characters.h"

#include <utf8proc.h>
#include <boost/locale/encoding_utf.hpp>

#include <algorithm>
#include <map>

namespace millrace::grammar {

Characters tidied(Characters characters) {
  std::ranges::sort(characters);
  Characters joined;
  for (const auto& [low, high] : characters) {
    if (joined.empty() || low > joined.back().second + 1) joined.emplace_back(low, high);
    joined.back().second = std::max(joined.back().second, high);
  }
  return joined;
}

Characters all_but(const Characters& characters) {
  Characters rest;
  char32_t next = 0;
  for (const auto& [low, high] : tidied(characters)) {
    if (low > next) rest.emplace_back(next, low - 1);
    next = high + 1;
  }
  if (next <= kLastCharacter) rest.emplace_back(next, kLastCharacter);
  return rest;
}

Characters common_to(const Characters& a, const Characters& b) {
  Characters missing = all_but(a);
  std::ranges::copy(all_but(b), std::back_inserter(missing));
  return all_but(missing);
}

Characters text_characters() { return {{0, 0xd7ff}, {0xe000, kFirstMarker - 1}}; }

Characters text_and(const Characters& markers) {
  Characters all = text_characters();
  all.insert(all.end(), markers.begin(), markers.end());
  return tidied(std::move(all));
}

Characters category(std::string_view name) {
  static const auto kCategories = [] {
    std::map<std::string_view, Characters> all;
    for (char32_t c = 0; c <= kLastCharacter; ++c) {
      Characters& own = all[utf8proc_category_string(static_cast<utf8proc_int32_t>(c))];
      if (own.empty() || own.back().second + 1 != c) own.emplace_back(c, c);
      own.back().second = c;
    }
    return all;
  }();
  Characters found;
  for (const auto& [known, characters] : kCategories) {
    if (!name.empty() && known.starts_with(name))
      found.insert(found.end(), characters.begin(), characters.end());
  }
  return tidied(std::move(found));
}

std::u32string decoded(std::string_view utf8) {
  return boost::locale::conv::utf_to_utf<char32_t>(utf8.data(), utf8.data() + utf8.size());
}

std::string encoded(std::u32string_view text) {
  return boost::locale::conv::utf_to_utf<char>(text.data(), text.data() + text.size());
}

}  // namespace millrace::grammar
