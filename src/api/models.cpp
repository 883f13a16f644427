#include "api/models.h"

#include <format>

#include "api/http.h"
#include "base/text.h"

namespace millrace::api {

std::string_view name_of(ModelKind kind) {
  return kind == ModelKind::kLanguage    ? "language"
         : kind == ModelKind::kEmbedding ? "embedding"
                                         : "reranking";
}

bool Model::is_called(std::string_view other) const {
  return other == name || std::ranges::count(aliases, other) > 0;
}

coordinator::Health Model::health() const {
  coordinator::Health health = served.health();
  if (std::string trouble = health.is_ready() ? "" : file_trouble(); !trouble.empty())
    health.detail = std::move(trouble);
  return health;
}

const std::shared_ptr<Model>& find_model(const ModelList& models, std::string_view name,
                                         std::optional<ModelKind> kind) {
  std::vector<std::string> names;
  for (const std::shared_ptr<Model>& model : models) {
    const bool suits = model->kind == kind.value_or(model->kind);
    if (suits && (name.empty() || model->is_called(name))) return model;
    if (model->is_called(name)) {
      throw Refusal(400, "wrong_kind_of_model",
                    std::format("This route is for {} models, and '{}' is for {}.", name_of(*kind), name,
                                name_of(model->kind)),
                    "model");
    }
    if (suits) names.push_back(std::format("'{}'", model->name));
  }
  if (names.empty())
    throw Refusal(404, "model_not_found", std::format("No {} model is served here.", name_of(*kind)),
                  "model");
  throw Refusal(404, "model_not_found",
                std::format("The model '{}' is not served here; {} {}. The server's --alias gives its first "
                            "model another name.",
                            name.substr(0, 200), join(names, ", "), names.size() > 1 ? "are" : "is"),
                "model");
}

}  // namespace millrace::api
