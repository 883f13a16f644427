#pragma once

#include <list>
#include <nlohmann/json.hpp>

#include "coordinator/cluster_port.h"
#include "server/open_model.h"
#include "wire/local_workers.h"

namespace millrace::server {

// Throws InputError if two of the models have a name or an alias in common.
void require_distinct_names(const std::vector<ModelSettings>& models);

// How the settings of models that are added or removed while the server runs are read and remembered.
struct Configuration {
  std::function<ModelSettings(const Json& request)> read;  // Throws InputError.
  // These two throw Error.
  std::function<void(const Json& request)> remember;
  std::function<void(const std::string& name)> forget;
};

// Joins the API's models to the pool's, and changes both while the server runs. Use it on the loop's thread.
class ServedModels final : public api::Models {
 public:
  // Each draft model's worker is added to `local_workers`.
  ServedModels(wire::Loop& loop, coordinator::ClusterPort& port, wire::LocalWorkers& local_workers,
               Configuration configuration);
  ~ServedModels() override;

  api::Model& enlist(const OpenedModel& opened);
  // Serves exactly these models from now on. A model whose settings are unchanged is left alone. A model
  // whose settings have changed keeps serving until it has been opened again.
  void reload(const std::vector<ModelSettings>& models);

  [[nodiscard]] const api::ModelList& list() const override { return list_; }
  void add(const Json& request, std::function<void(const std::string&)> done) override;
  void remove(const api::Model& model) override;
  bool drain(const std::string& worker) override { return port_.pool().drain(worker); }
  void clear_conversations() override { port_.pool().clear_conversations(); }
  [[nodiscard]] std::string join_command() const override;

 private:
  // Lets other threads post tasks to the loop. Tasks that are posted after this object is destroyed are
  // dropped.
  struct Mailbox;
  // A model that is being served: its files, and its counterpart in the pool.
  struct Served {
    OpenedModel opened;
    // The model is removed from the pool when the last copy of this pointer goes.
    std::shared_ptr<coordinator::ManagedModel> managed;
  };
  // A model that has been added, whose client waits to hear whether it fits.
  struct Addition {
    std::string name;
    Json request;
    std::function<void(const std::string&)> done;
    double waited_s = 0;
  };

  // Opens the model on another thread. Then calls `then` on the loop, with the model or with null and the
  // reason for the failure.
  void open(const ModelSettings& settings, std::function<void(const OpenedModel*, const std::string&)> then);
  api::Model& publish(const Served& served);
  void drop(const std::string& name);
  void drop_unwanted();
  bool conclude(const Addition& addition);
  void watch_additions();

  coordinator::ClusterPort& port_;
  wire::LocalWorkers& local_workers_;
  const Configuration configuration_;
  api::ModelList list_;
  std::map<std::string, Served> served_;  // By name.
  // The settings of each model that is being opened, by its name. A result for older settings is discarded.
  std::map<std::string, ModelSettings> opening_;
  // The models to remove. The server's last model stays until another has been added.
  std::set<std::string> unwanted_;
  std::list<Addition> additions_;
  wire::Timer timer_;
  std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace millrace::server
