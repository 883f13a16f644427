#include "model/family.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "model/config.h"

namespace millrace::model {
namespace {

[[noreturn]] void refuse_family(std::string_view name, std::string_view file) {
  std::vector<std::string> known;
  for (const Family& family : families()) known.emplace_back(family.name);
  throw InputError("{}: unknown model family '{}'; the supported families are {}", file,
                   printable(name.substr(0, 80)), join(known, ", "));
}

}  // namespace

const Family& family_named(std::string_view name, std::string_view file) {
  const auto found = std::ranges::find(families(), name, &Family::name);
  if (found == families().end()) refuse_family(name, file);
  return *found;
}

const Family& family_of(const Config& config) {
  const std::vector<std::string> architectures = config.texts("architectures");
  const std::string name = architectures.empty() ? config.text("model_type") : architectures.front();
  for (const Family& family : families()) {
    if (std::ranges::count(architectures.empty() ? family.model_types : family.architectures, name) > 0) {
      return family;
    }
  }
  refuse_family(name, config.file());
}

}  // namespace millrace::model
