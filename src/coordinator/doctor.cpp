#include "coordinator/doctor.h"

#include <future>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/system.h"
#include "base/units.h"
#include "model/embedding_model.h"
#include "model/model_file.h"
#include "wire/client.h"

namespace millrace::coordinator {
namespace {

std::string describe(const wire::LinkSpeed& speed) {
  return std::format("{} round trip, {}/s", format_seconds(2 * speed.latency_s),
                     format_bytes(speed.bytes_per_s));
}

Finding check_version(const wire::InspectionT& inspection) {
  return {inspection.protocol == wire::kProtocol, "version",
          std::format("this machine runs {} (protocol {}), the coordinator {} (protocol {})", version(),
                      wire::kProtocol, inspection.version, inspection.protocol)};
}

Finding check_model(const fs::path& path, const std::vector<std::string>& hashes) {
  try {
    const auto is_known = [&](const std::string& hash) { return std::ranges::count(hashes, hash) > 0; };
    const auto is_known_file = [&](const fs::path& file) { return is_known(model::remembered_sha256(file)); };
    const Finding found{true, "model", path.string() + " is the cluster's model"};
    if (model::embedding_kind(path)) {
      if (is_known_file(path)) return found;
      throw Error("{}: no model of the cluster has its hash", path.string());
    }
    const model::ModelFile model(path);
    for (const model::Part& part : model.shape().parts({0, model.shape().layers})) {
      const std::string hash = model.part_sha256(part);
      if (is_known(hash)) continue;
      // For a model on the hub, the cluster lists the hashes of whole files, so those are compared too.
      if (std::ranges::all_of(model.files(), is_known_file)) break;
      throw Error("{}: its {} has the hash {}, which no model of the cluster has", path.string(),
                  model.shape().name_of(part), hash);
    }
    return found;
  } catch (const Error& error) {
    return {false, "model", error.what()};
  }
}

Finding check_worker(const wire::Key& key, const std::string& name, const wire::Address& address) {
  try {
    wire::Client client(key, address);
    return {
        true, "link",
        std::format("from here to {} at {}: {}", name, address.text(), describe(wire::measure_link(client)))};
  } catch (const Error& error) {
    return {false, "link",
            std::format("from here to {}: {}; open that port, or give the worker --listen or --advertise",
                        name, error.what())};
  }
}

void check_cluster(const wire::Key& key, const wire::Address& coordinator, const Json& cluster,
                   std::vector<Finding>& findings) {
  // The workers are checked in parallel, since each dead link takes seconds to fail.
  std::vector<std::future<Finding>> links;
  for (const Json& node : cluster.at("nodes")) {
    const std::string name = node.at("name");
    links.push_back(
        std::async(std::launch::async, check_worker, key, name,
                   wire::Address::parse(node.at("address").get<std::string>(), name).seen_with(coordinator)));
    for (const Json& link : node.at("unreachable")) {
      const std::string to = link.at("to").is_null() ? "the coordinator" : link.at("to").get<std::string>();
      findings.push_back(
          {false, "link", std::format("from {} to {}: {}", name, to, link.at("error").get<std::string>())});
    }
  }
  for (auto& link : links) findings.push_back(link.get());
  for (const Json& event : cluster.at("events")) {
    const auto name = [](const Json& node) { return node.at("name"); };
    if (event.at("kind") != "refused" ||
        std::ranges::count(cluster.at("nodes"), event.at("worker"), name) > 0)
      continue;
    findings.push_back({false, "worker",
                        std::format("{} was refused: {}", event.at("worker").get<std::string>(),
                                    event.at("detail").get<std::string>())});
  }
  for (const Json& absent : cluster.at("absent")) {
    if (absent.at("state") == "away")
      findings.push_back({false, "worker",
                          std::format("{} is away: {}", absent.at("name").get<std::string>(),
                                      absent.at("reason").get<std::string>())});
  }
  for (const Json& model : cluster.at("models")) {
    const bool is_whole = model.at("usable_context") == model.at("context");
    const std::string detail =
        is_whole ? "a live route covers every layer" : model.at("detail").get<std::string>();
    const std::string name =
        cluster.at("models").size() > 1 ? model.at("model").get<std::string>() + ": " : "";
    findings.push_back({is_whole || model.at("state") == "sleeping", "cluster", name + detail});
  }
}

}  // namespace

std::vector<Finding> examine(const wire::Address& coordinator, const fs::path& model) {
  std::vector<Finding> findings;
  std::string subject = "token";
  try {
    const wire::Key key = wire::stretch(wire::require_token());
    subject = "coordinator";
    wire::InspectionT inspection;
    {
      wire::Client client(key, coordinator);
      findings.push_back({true, "token", "accepted"});
      findings.push_back(
          {true, subject, std::format("{}: {}", coordinator.text(), describe(wire::measure_link(client)))});
      client.send(wire::encode(wire::InspectT{}));
      inspection = client.receive<wire::InspectionT>();
    }
    findings.push_back(check_version(inspection));
    if (!findings.back().ok) return findings;
    if (!model.empty()) findings.push_back(check_model(model, inspection.part_hashes));
    check_cluster(key, coordinator, parse_json(inspection.cluster, "the coordinator's report"), findings);
  } catch (const std::exception& error) {
    findings.push_back({false, subject, error.what()});
  }
  return findings;
}

}  // namespace millrace::coordinator
