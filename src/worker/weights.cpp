#include "worker/weights.h"

#include "base/log.h"
#include "import/remote_model.h"
#include "model/digest.h"

namespace millrace::worker {
namespace {

import::HubModel origin_of(const wire::HubT& hub) {
  import::HubModel origin{hub.repository, hub.commit};
  for (const auto& file : hub.files) origin.files.push_back({file->name, file->sha256});
  return origin;
}

// Lists the model files on this machine that may hold the weights: the coordinator's own file, those of
// --model, and then whatever this user has imported.
std::vector<fs::path> local_models(const wire::AssignT& assign, const Options& options) {
  std::vector<fs::path> paths = options.models;
  if (options.beside_coordinator && !assign.path.empty()) paths.insert(paths.begin(), assign.path);
  std::error_code absent;
  for (fs::recursive_directory_iterator it(cache_directory() / "models", absent), end; it != end;
       it.increment(absent)) {
    if (it->path().extension() == ".gguf") paths.push_back(it->path());
  }
  return paths;
}

void require_same(const model::ModelFile& model, const wire::AssignT& assign,
                  const std::vector<model::Part>& parts) {
  const std::string name = model.files().front();
  if (assign.hub) {
    if (!std::ranges::equal(model.files(), assign.hub->files, {}, model::remembered_sha256,
                            &wire::HubFileT::sha256))
      throw Error("{} has another hash than the file on the hub", name);
    return;
  }
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (model.part_sha256(parts[i]) != assign.parts[i]->sha256)
      throw Error("{}: its {} has another hash than the coordinator's", name,
                  model.shape().name_of(parts[i]));
  }
}

std::optional<model::ModelFile> find_local(const wire::AssignT& assign, const model::Shape& shape,
                                           const std::vector<model::Part>& parts, const Options& options) {
  std::vector<fs::path> paths = local_models(assign, options);
  if (const auto downloaded = assign.hub ? import::find_downloaded(origin_of(*assign.hub)) : std::nullopt)
    paths.push_back(*downloaded);
  std::string problem;
  for (const fs::path& path : paths) {
    try {
      model::ModelFile model(path, &shape);
      require_same(model, assign, parts);
      return model;
    } catch (const Error& error) {
      if (path == assign.path || std::ranges::count(options.models, path) > 0) problem = error.what();
    }
  }
  if (!problem.empty()) log::warning("{}; fetching the weights instead", problem);
  return std::nullopt;
}

std::vector<wire::PartT> own_parts(const wire::AssignT& assign, const Options& options, const wire::Key& key,
                                   const std::atomic<bool>& cancelled) {
  std::vector<wire::PartT> parts;
  parts.reserve(assign.parts.size());
  for (const auto& part : assign.parts) parts.push_back(*part);
  if (!assign.share) return parts;
  wire::Client client(key, options.coordinator, &cancelled);
  client.channel().set_patience(wire::kClientPatienceS);
  for (wire::PartT& part : parts) {
    wire::ShardT shard;
    shard.sha256 = part.sha256;
    shard.share = std::make_unique<wire::ShareT>(*assign.share);
    client.send(wire::encode(std::move(shard)));
    part = client.receive<wire::PartT>();
  }
  return parts;
}

void check_against_hub(const model::ModelFile& model, const import::HubModel& origin) {
  try {
    if (import::has_published_hashes(model, origin)) return;
  } catch (const Error& error) {
    return log::warning("the weights were not checked against the hub's hash: {}", error.what());
  }
  for (const fs::path& part : model.files()) fs::remove(part);
  throw Error("the weights of {} arrived corrupt: their checksum is not the hub's. Nothing was kept",
              origin.repository);
}

}  // namespace

model::ModelFile open_metadata(const std::vector<std::uint8_t>& bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const fs::path path = model::part_path(model::sha256_of(text));
  write_file(path, text);
  return model::ModelFile::from_parts({path});
}

Weights obtain_weights(const wire::AssignT& assign, const model::Shape& shape, const FetchContext& context) {
  const std::vector<model::Part> parts = shape.parts({assign.begin, assign.end});
  if (parts.size() != assign.parts.size())
    throw Error("the coordinator listed the wrong parts for these layers");
  const GroupShare share = wire::share_in(assign.share);
  if (auto model = find_local(assign, shape, parts, context.options)) return {model->divided(share)};

  std::vector<fs::path> paths;
  std::vector<Fetcher::Wanted> wanted;
  for (wire::PartT& part : own_parts(assign, context.options, context.key, context.cancelled)) {
    paths.push_back(model::part_path(part.sha256));
    wanted.push_back({std::move(part), parts[wanted.size()]});
  }
  const Fetcher::OpenHub open_hub = [&] {
    return import::open_remote(origin_of(*assign.hub), shape).divided(share);
  };
  const std::uint64_t fetched_bytes =
      Fetcher(context, assign.hub ? open_hub : nullptr).fetch(std::move(wanted));
  const model::ModelFile model = model::ModelFile::from_parts(paths);
  if (assign.hub && fetched_bytes > 0 && share.is_whole() && model.holds({0, shape.layers}))
    check_against_hub(model, origin_of(*assign.hub));
  return {model, fetched_bytes};
}

std::pair<fs::path, std::uint64_t> obtain_whole_file(const wire::AssignT& assign,
                                                     const FetchContext& context) {
  if (assign.parts.size() != 1) throw Error("the coordinator listed the wrong parts for an embedding model");
  const wire::PartT& part = *assign.parts[0];
  for (const fs::path& path : local_models(assign, context.options)) {
    std::error_code absent;
    if (fs::file_size(path, absent) == part.bytes && model::remembered_sha256(path) == part.sha256)
      return {path, 0};
  }
  return {model::part_path(part.sha256), Fetcher(context, nullptr).fetch({{part}})};
}

}  // namespace millrace::worker
