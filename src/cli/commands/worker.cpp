#include "cli/command.h"
#include "cli/forward.h"

namespace millrace::cli {
namespace {

const Command kWorker(11, [](CLI::App& app) {
  forward(app, "worker", "Offer this machine to a cluster", "millrace-worker");
});

}  // namespace
}  // namespace millrace::cli
