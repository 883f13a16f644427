#include "api/overview.h"

#include <nlohmann/json.hpp>

#include <deque>
#include <set>

namespace millrace::api {
namespace {

Json describe_one(const Model& model) {
  Json cluster = {{"model", model.name}, {"kind", name_of(model.kind)}};
  cluster.update(model.served.describe());
  if (const coordinator::Health health = model.health(); !health.is_ready())
    cluster["detail"] = health.detail;
  cluster["cache_hit_rate"] = model.metrics.cache_hit_rate();
  cluster["latency"] = model.metrics.latency();
  for (const char* list : {"nodes", "absent", "links", "events"}) {
    if (!cluster.contains(list)) cluster[list] = Json::array();
    for (Json& item : cluster[list]) item["model"] = model.name;
  }
  return cluster;
}

bool holds_layers(const Json& node) { return node.contains("layers") && !node["layers"].is_null(); }

Json summary_of(const Json& cluster) {
  Json summary;
  for (const char* key : {"model", "kind", "state", "detail", "layers", "context", "usable_context",
                          "cache_hit_rate", "requests", "measured", "demand_tokens_per_s"})
    summary[key] = cluster.value(key, Json());
  summary["workers"] = Json::array();
  for (const Json& node : cluster["nodes"]) {
    if (holds_layers(node)) summary["workers"].push_back(node["name"]);
  }
  return summary;
}

}  // namespace

std::optional<std::string> find_trouble(const ModelList& models) {
  for (const std::shared_ptr<Model>& model : models) {
    const coordinator::Health health = model->health();
    if (!health.takes_requests() && (model->is_expected || model == models.front()))
      return models.size() > 1 ? model->name + ": " + health.detail : health.detail;
  }
  return std::nullopt;
}

Json describe_pool(const ModelList& models, const Model* shown) {
  Json pool;
  Json summaries = Json::array();
  Json all = {{"nodes", Json::array()},
              {"absent", Json::array()},
              {"links", Json::array()},
              {"events", Json::array()}};
  for (const std::shared_ptr<Model>& model : models) {
    Json cluster = describe_one(*model);
    summaries.push_back(summary_of(cluster));
    for (const auto& [key, list] : all.items())
      list.insert(list.end(), cluster[key].begin(), cluster[key].end());
    if (pool.is_null() || model.get() == shown) pool = std::move(cluster);
  }
  if (shown == nullptr) {
    // A worker is listed for each model that it holds layers of, or else once.
    std::set<Json> listed;
    auto& nodes = all["nodes"].get_ref<Json::array_t&>();
    for (const Json& node : nodes) {
      if (holds_layers(node)) listed.insert(node["name"]);
    }
    std::erase_if(
        nodes, [&](const Json& node) { return !holds_layers(node) && !listed.insert(node["name"]).second; });
    // What concerns a whole machine is listed by every model.
    for (const char* list : {"absent", "events"}) {
      std::set<Json> seen;
      std::erase_if(all[list].get_ref<Json::array_t&>(), [&](Json item) {
        item.erase("model");
        return !seen.insert(std::move(item)).second;
      });
    }
    std::ranges::stable_sort(all["events"].get_ref<Json::array_t&>(), {},
                             [](const Json& event) { return event.value("time", 0.0); });
    pool.update(all);
  }
  pool["history"] = (shown != nullptr ? *shown : *models.front()).metrics.history();
  pool["models"] = std::move(summaries);
  return pool;
}

Json describe_keys(const UsageByKey& usage) {
  Json keys = Json::array();
  for (const auto& [name, used] : usage) {
    keys.push_back({{"name", name},
                    {"requests", used.requests},
                    {"prompt_tokens", used.prompt_tokens},
                    {"completion_tokens", used.completion_tokens},
                    {"batch_tokens", used.batch_tokens}});
  }
  return keys;
}

std::string metrics_page(const ModelList& models, const UsageByKey& usage) {
  std::deque<Json> clusters;
  std::vector<Metrics::Subject> subjects;
  for (const std::shared_ptr<Model>& model : models)
    subjects.push_back({model->name, &model->metrics, &clusters.emplace_back(model->served.describe()),
                        model->served.health().is_ready()});
  return Metrics::prometheus(subjects, usage);
}

}  // namespace millrace::api
