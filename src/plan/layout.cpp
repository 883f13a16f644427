#include "plan/layout.h"

#include <nlohmann/json.hpp>

#include <map>

#include "base/error.h"
#include "base/text.h"
#include "cluster/ini.h"
#include "cluster/names.h"
#include "plan/plan.h"
#include "plan/stages.h"

namespace millrace::plan {
namespace {

// Checks each entry of a layout file against the cluster and the model.
class LayoutBuilder {
 public:
  explicit LayoutBuilder(const Problem& problem) : problem_(problem), layout_(problem.cluster.size()) {
    for (const cluster::Machine& machine : problem.cluster.machines()) names_.push_back(machine.name);
  }

  void add(const std::string& name, Placement placement, const std::string& place) {
    if (!seen_.emplace(name, place).second) {
      throw InputError("{}: duplicate name \"{}\", also at {}", place, printable(name), seen_[name]);
    }
    if (placement.layers.empty()) return;
    cluster::require_known(name, names_, "machine", place);
    if (placement.layers.end > problem_.model.layers) {
      throw InputError("{}: layers [{}, {}] go past the model's {}", place, placement.layers.begin,
                       placement.layers.end, problem_.model.layers);
    }
    const Placement& first = groups_.try_emplace(placement.group, placement).first->second;
    if (placement.group > 0 && (first.layers != placement.layers || first.pipeline != placement.pipeline))
      throw InputError("{}: the members of group {} must have the same layers and pipeline", place,
                       placement.group);
    layout_[*problem_.cluster.find(name)] = placement;
  }

  [[nodiscard]] Layout finish(const fs::path& path) const {
    if (const auto hole = find_hole(layout_, problem_.model.layers)) {
      const std::string layers = hole->size() == 1
                                     ? std::format("layer {}", hole->begin)
                                     : std::format("layers {} to {}", hole->begin, hole->end - 1);
      throw InputError("{}: the layout has a hole: no machine holds {}", path.string(), layers);
    }
    return layout_;
  }

 private:
  const Problem& problem_;
  Layout layout_;
  std::vector<std::string> names_;
  std::map<std::string, std::string> seen_;
  std::map<int, Placement> groups_;
};

void read_helix_layout(const fs::path& path, LayoutBuilder& builder) {
  constexpr std::string_view kPrefix = "compute_node_";
  const cluster::Ini ini(path);
  const int offset = ini.integer(ini.value(ini.section("Settings"), "offset"));
  for (const auto& [key, value] : ini.section("Solution").values) {
    const std::string place = ini.place(value.line);
    if (!key.starts_with(kPrefix))
      throw InputError("{}: expected compute_node_<number>, not \"{}\"", place, printable(key));
    LayerRange range;
    for (const cluster::Ini::Value& item : ini.list(value)) {
      const int layer = ini.integer(item);
      if (range.empty()) range = {layer, layer};
      if (layer != range.end++)
        throw InputError("{}: layers must be consecutive, but {} follows {}", place, layer, range.end - 2);
    }
    builder.add(std::to_string(ini.integer({key.substr(kPrefix.size()), value.line}) - offset), {range},
                place);
  }
}

void read_json_layout(const fs::path& path, LayoutBuilder& builder) {
  const Json json = parse_json(read_text(path), path.string());
  if (!json.is_object() || !json.contains("nodes") || !json["nodes"].is_array()) {
    throw InputError("{}: expected a plan with a list of \"nodes\"", path.string());
  }
  if (json.value("version", Json(kPlanVersion)) != kPlanVersion) {
    throw InputError("{}: this program reads plans of version {}", path.string(), kPlanVersion);
  }
  const auto is_count = [](const Json& value) { return value.is_number_unsigned() && value <= 1'000'000; };
  int index = 0;
  for (const Json& node : json["nodes"]) {
    const std::string place = std::format("{}: nodes[{}]", path.string(), index++);
    if (!node.contains("name") || !node["name"].is_string() || !node.contains("layers")) {
      throw InputError("{}: needs \"name\", in quotes, and \"layers\"", place);
    }
    const Json& layers = node["layers"];
    Placement placement;
    if (!layers.is_null()) {
      if (!layers.is_array() || layers.size() != 2 || !is_count(layers[0]) || !is_count(layers[1]) ||
          layers[0] >= layers[1]) {
        throw InputError("{}: \"layers\" must be null or [first, one past the last], such as [0, 8]", place);
      }
      const Json pipeline = node.value("pipeline", Json(0U));
      if (!is_count(pipeline)) throw InputError("{}: \"pipeline\" must be a whole number", place);
      const Json group = node.value("group", Json()).is_null() ? Json(0U) : node["group"];
      if (!is_count(group)) throw InputError("{}: \"group\" must be null or a whole number", place);
      const Json share = node.value("share", Json(1U));
      if (!is_count(share) || share < 1 || share > kMaxShareWeight)
        throw InputError("{}: \"share\" must be a whole number from 1 to {}", place, kMaxShareWeight);
      placement = {{layers[0].get<int>(), layers[1].get<int>()},
                   pipeline.get<int>(),
                   group.get<int>(),
                   share.get<int>()};
    }
    builder.add(node["name"].get<std::string>(), placement, place);
  }
}

}  // namespace

Layout read_layout(const fs::path& path, const Problem& problem) {
  LayoutBuilder builder(problem);
  (lower(path.extension().string()) == ".ini" ? read_helix_layout : read_json_layout)(path, builder);
  return builder.finish(path);
}

}  // namespace millrace::plan
