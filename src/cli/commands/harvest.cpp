#include "cli/command.h"
#include "cli/forward.h"

namespace millrace::cli {
namespace {

const Command kHarvest(60, [](CLI::App& app) {
  forward(app, "harvest", "Run side tasks in a pipeline's bubbles", "millrace-harvest");
});

}  // namespace
}  // namespace millrace::cli
