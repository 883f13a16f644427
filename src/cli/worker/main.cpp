#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/units.h"
#include "cli/program.h"
#include "cluster/profile.h"
#include "profile_command.h"
#include "wire/local_workers.h"
#include "worker/host.h"

namespace millrace::cli {
namespace {

struct Flags {
  std::string join;
  std::string name;
  std::string device;
  std::string memory;
  std::string host_memory;
  std::string kv_disk;
  std::string kv_max_age = "7d";
  std::string listen;
  std::string advertise;
  std::string latency_budget = "5ms";
  int threads = 0;
  std::optional<int> device_index;  // Which device this process has, if one command offers several.
  bool checks_device = false;       // Only find out whether the device can be used, and then exit.
  worker::Options options;
};

// Parses the address in a flag. A fixed port is raised by `device_index`, so that each device has its own.
std::optional<wire::Address> address_for(const std::string& text, std::string_view flag, int device_index) {
  if (text.empty()) return std::nullopt;
  wire::Address address = wire::Address::parse(text, flag);
  if (address.port != 0) address.port += device_index;
  return address;
}

worker::Options options_of(const Flags& flags) {
  if (flags.join.empty()) throw InputError("--join HOST:PORT is required; `millrace serve` shows it");
  worker::Options options = flags.options;
  options.coordinator = wire::Address::parse(flags.join, "--join");
  options.name_is_chosen = !flags.name.empty();
  options.latency_budget_s = parse_seconds(flags.latency_budget, "--latency-budget");
  if (!flags.memory.empty()) options.memory_bytes = parse_bytes(flags.memory, "--memory");
  if (!flags.host_memory.empty()) options.host_memory_bytes = parse_bytes(flags.host_memory, "--host-memory");
  if (!flags.kv_disk.empty()) options.kv_disk_bytes = parse_bytes_or_zero(flags.kv_disk, "--kv-disk");
  options.kv_max_age_s = parse_seconds(flags.kv_max_age, "--kv-max-age");
  const bool timed = !options.timed_profile.empty();
  if (timed) cluster::read_profile(options.timed_profile);
  options.device = engine::find_device(flags.device.empty() ? "cpu" : flags.device);
  if (timed) options.device.kernels = "timed rehearsal, no model is computed";
  options.name = options.name_is_chosen ? flags.name : host_name();
  if (flags.device_index) options.name += "/" + options.device.name;
  options.threads = flags.threads > 0 ? flags.threads : usable_cores();
  options.listen = address_for(flags.listen, "--listen", flags.device_index.value_or(0));
  options.advertise = address_for(flags.advertise, "--advertise", flags.device_index.value_or(0));
  return options;
}

// Replaces this process with a fresh one, which is the only way to recover a device that has hung.
[[noreturn]] void start_again(std::vector<std::string> arguments) {
  std::string program = sibling_program("millrace-worker");
  std::vector<char*> words{program.data()};
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  execv(words[0], words.data());
  std::_Exit(1);
}

void work(const worker::Options& options, const std::vector<std::string>& arguments) {
  const wire::Key key = wire::stretch(wire::require_token());
  wire::Loop loop;
  const auto on_end = [&](const std::string& cause) {
    if (!cause.empty()) throw InputError("{}", cause);
    loop.stop();
  };
  const auto on_hung = [&] {
    log::error("{} has stopped answering; this worker starts again", options.device.name);
    start_again(arguments);
  };
  worker::Host worker(loop, options, key, {on_end, on_hung});
  bool draining = false;
  loop.on_signals({SIGINT, SIGTERM},
                  [&](int) { std::exchange(draining, true) ? loop.stop() : worker.drain(); });
  wire::wake_promptly();
  loop.run();
}

// Each device gets its own process, since an error in a GPU's back end ends the whole process.
void supervise(const std::vector<engine::Device>& devices, const std::vector<std::string>& arguments) {
  std::vector<std::vector<std::string>> commands(devices.size(), arguments);
  for (std::size_t i = 0; i < devices.size(); ++i)
    commands[i].insert(commands[i].end(),
                       {"--device=" + devices[i].name, std::format("--device-index={}", i)});
  wire::Loop loop;
  int status = 0;
  wire::LocalWorkers workers(loop, commands, wire::require_token(), [&](int least) {
    status = least;
    loop.stop();
  });
  loop.on_signals({SIGINT, SIGTERM}, [&](int signal) { workers.stop(signal); });
  loop.run();
  if (status != 0) throw CLI::RuntimeError(status);
}

void offer(const Flags& flags, const std::vector<std::string>& arguments) {
  if (flags.checks_device) return static_cast<void>(engine::find_device(flags.device));
  const worker::Options options = options_of(flags);
  if (!flags.device.empty() || !options.timed_profile.empty()) return work(options, arguments);
  std::vector<engine::Device> devices = engine::list_devices();
  if (devices.size() == 1) return work(options, arguments);
  // The CPU, which is listed last, is left out if a GPU uses main memory, or --memory would be offered twice.
  if (options.memory_bytes && std::ranges::any_of(devices, &engine::Device::unified)) devices.pop_back();
  supervise(devices, arguments);
}

void add_flags(CLI::App& app, Flags& flags) {
  app.add_option("--join", flags.join, "The coordinator's cluster port")->type_name("HOST:PORT");
  app.add_option("--name", flags.name, "Its name in the cluster (default: the host's name)");
  app.add_option("--threads", flags.threads, "Compute threads (default: one for each core)")
      ->check(CLI::Range(1, 512));
  app.add_option(
         "--memory", flags.memory,
         "For weights and KV, on each device (default: nearly all that a GPU has free, 85% of main memory)")
      ->type_name("SIZE");
  app.add_option("--host-memory", flags.host_memory,
                 "For a GPU's snapshots, and experts that it has no room for (default: 85% of what is free, "
                 "or none with --memory)")
      ->type_name("SIZE");
  app.add_option(
         "--kv-disk", flags.kv_disk,
         "For conversations on disk, for each device; 0 for none (default: a quarter of what is free)")
      ->type_name("SIZE");
  app.add_option("--kv-max-age", flags.kv_max_age, "How long an unused conversation stays on disk")
      ->capture_default_str();
  app.add_option("--max-layers", flags.options.max_layers, "Hold at most this many layers")
      ->check(CLI::Range(1, 100000));
  app.add_option(
      "--device", flags.device,
      "cpu, cuda:0, ..., or cuda:0,1 for GPUs that share each layer (default: every GPU apart, and the CPU)");
  app.add_option("--device-index", flags.device_index)->group("");
  app.add_option("--listen", flags.listen, "For peers (default: the interface it joined through, any port)")
      ->type_name("ADDR:PORT");
  app.add_option("--advertise", flags.advertise, "Where peers reach it, if that differs")
      ->type_name("ADDR:PORT");
  app.add_option("--model", flags.options.models,
                 "A copy of a model's GGUF on this machine, to save the transfer; may be repeated")
      ->check(CLI::ExistingFile)
      ->allow_extra_args(false);
  app.add_flag("--beside-coordinator", flags.options.beside_coordinator)->group("");
  app.add_flag("--only-drafts", flags.options.only_drafts)->group("");
  app.add_flag("--check-device", flags.checks_device)->group("");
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
    if (app.get_subcommands().empty()) millrace::cli::offer(flags, {argv + 1, argv + argc});
  });
  return millrace::cli::run(app, argc, argv);
}
