#pragma once

#include <map>
#include <optional>
#include <string>

#include "grammar/rules.h"
#include "grammar/schema.h"

namespace millrace::grammar {

// Rules for the values that fit one schema. Declared properties come in the schema's order, before any
// others.
class Values {
 public:
  // With a `quote`, keys are bare, and strings lie unescaped between two of it. The schema must outlive this.
  Values(Rules& rules, const Json& schema, std::u32string quote = {});

  Item value(const Parts& parts, bool strings_too = true);
  // The strings among them, as they are. Empty if any string will do.
  std::optional<Automaton> strings(const Parts& parts);
  std::vector<Parts> cases(const Parts& parts);

  Schema& schema() { return schema_; }

 private:
  struct Member {
    Item item;
    bool required;
  };

  Alternatives ways(const Parts& parts, bool strings_too);
  Sequence listed(const Json& value);
  Sequence key(const std::string& name);
  Sequence string(const Parts& parts);
  Sequence array(const Parts& parts);
  Sequence object(const Parts& parts);
  Item other_members(const Parts& parts, const std::vector<std::string>& declared,
                     const std::optional<Automaton>& names);
  Item members(const std::vector<Member>& declared, const Item& other, Schema::Bounds count);
  [[nodiscard]] Spelling spelling() const { return quote_.empty() ? Spelling::kJson : Spelling::kAsTheyAre; }
  [[nodiscard]] Item quote() const { return literal(quote_.empty() ? U"\"" : quote_); }

  Rules& rules_;
  Schema schema_;
  std::u32string quote_;
  std::map<std::pair<Parts, bool>, Item> known_;
  int depth_ = 0;
};

}  // namespace millrace::grammar
