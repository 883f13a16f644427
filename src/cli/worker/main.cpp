#include <csignal>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/program.h"
#include "cluster/profile.h"
#include "profile_command.h"
#include "worker/worker.h"

namespace millrace::cli {
namespace {

struct Flags {
  std::string join;
  std::string name;
  std::string device;
  std::string memory;
  std::string listen;
  std::string advertise;
  std::string latency_budget = "5ms";
  int threads = 0;
  worker::Options options;
};

// With several devices, each takes the next port.
std::optional<wire::Address> address_for(const std::string& text, std::string_view flag, int device_index) {
  if (text.empty()) return std::nullopt;
  wire::Address address = wire::Address::parse(text, flag);
  if (address.port != 0) address.port += device_index;
  return address;
}

std::vector<worker::Options> options_by_device(const Flags& flags) {
  if (flags.join.empty()) throw InputError("--join HOST:PORT is required; `millrace serve` shows it");
  worker::Options options = flags.options;
  options.coordinator = wire::Address::parse(flags.join, "--join");
  options.name_is_chosen = !flags.name.empty();
  options.latency_budget_s = parse_seconds(flags.latency_budget, "--latency-budget");
  if (!flags.memory.empty()) options.memory_bytes = parse_bytes(flags.memory, "--memory");
  const bool timed = !options.timed_profile.empty();
  if (timed) cluster::read_profile(options.timed_profile);

  const auto devices = flags.device.empty() && !timed
                           ? engine::list_devices()
                           : std::vector{engine::find_device(flags.device.empty() ? "cpu" : flags.device)};
  std::vector<worker::Options> all;
  for (const engine::Device& device : devices) {
    const int index = static_cast<int>(all.size());
    options.device = device;
    if (timed) options.device.kernels = "timed rehearsal, no model is computed";
    options.name = options.name_is_chosen ? flags.name : host_name();
    if (devices.size() > 1) options.name += "/" + device.name;
    options.threads = flags.threads > 0 ? flags.threads : usable_cores();
    options.listen = address_for(flags.listen, "--listen", index);
    options.advertise = address_for(flags.advertise, "--advertise", index);
    all.push_back(options);
  }
  return all;
}

void work(const Flags& flags) {
  const std::vector<worker::Options> devices = options_by_device(flags);
  const wire::Key key = wire::stretch(wire::require_token());
  wire::Loop loop;
  std::map<std::string, worker::Worker> workers;  // By device.
  std::size_t running = devices.size();
  for (const worker::Options& options : devices) {
    workers.try_emplace(options.device.name, loop, options, key, [&] {
      if (--running == 0) loop.stop();
    });
  }
  bool draining = false;
  loop.on_signals({SIGINT, SIGTERM}, [&](int) {
    if (std::exchange(draining, true)) return loop.stop();
    for (auto& [device, worker] : workers) worker.drain();
  });
  wire::wake_promptly();
  for (std::size_t useful = workers.size();; --useful) {
    try {
      return loop.run();
    } catch (const worker::UselessDevice& useless) {
      if (useful == 1) throw;
      log::error("going on without {}: {}", useless.device, useless.what());
      workers.at(useless.device).drain();
    }
  }
}

void add_flags(CLI::App& app, Flags& flags) {
  app.add_option("--join", flags.join, "The coordinator's cluster port")->type_name("HOST:PORT");
  app.add_option("--name", flags.name, "Its name in the cluster (default: the host's name)");
  app.add_option("--threads", flags.threads, "Compute threads (default: one for each core)")
      ->check(CLI::Range(1, 512));
  app.add_option("--memory", flags.memory,
                 "For weights and KV, on each device (default: 85% of what is free)")
      ->type_name("SIZE");
  app.add_option("--max-layers", flags.options.max_layers, "Hold at most this many layers")
      ->check(CLI::Range(1, 100000));
  app.add_option("--device", flags.device, "cpu, cuda:0, ... (default: every GPU, and the CPU)");
  app.add_option("--listen", flags.listen, "For peers (default: the interface it joined through, any port)")
      ->type_name("ADDR:PORT");
  app.add_option("--advertise", flags.advertise, "Where peers reach it, if that differs")
      ->type_name("ADDR:PORT");
  app.add_option("--model", flags.options.model,
                 "A copy of the model's GGUF on this machine, to save the transfer")
      ->check(CLI::ExistingFile);
  app.add_flag("--harvest", flags.options.harvest, "Offer idle time to `millrace harvest`");
  app.add_option("--latency-budget", flags.latency_budget, "How long a side task may delay a batch")
      ->capture_default_str();
  auto* timed = app.add_option("--timed", flags.options.timed_profile,
                               "Rehearse: wait as this profile folder says instead of computing");
  app.add_option("--timed-width", flags.options.timed_width, "Shrink a rehearsal's activations to this width")
      ->check(CLI::Range(1, 65536))
      ->needs(timed);
  app.footer("Example:\n  MILLRACE_TOKEN=... millrace worker --join desk.local:7070 --memory 12GB");
}

}  // namespace
}  // namespace millrace::cli

int main(int argc, char** argv) {
  CLI::App app("Offer this machine to a cluster.", "millrace worker");
  millrace::cli::Flags flags;
  millrace::cli::add_flags(app, flags);
  millrace::cli::add_profile(app);
  app.callback([&] {
    if (app.get_subcommands().empty()) millrace::cli::work(flags);
  });
  return millrace::cli::run(app, argc, argv);
}
