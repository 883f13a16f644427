#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <fstream>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/program.h"
#include "harvest/client/link.h"
#include "harvest/manager/keepers.h"
#include "harvest/manager/manager.h"
#include "harvest/manager/page.h"
#include "harvest/manager/present.h"
#include "harvest/manager/profile.h"

namespace millrace::cli {
namespace {

using harvest::Store;

// The words after "--". They are kept from CLI11, which would read a word such as [a,b] as a list.
std::vector<std::string> command_words;

double parse_percent(std::string_view text, std::string_view flag) {
  const std::string_view number = trim(text);
  const auto value = number.ends_with('%') ? parse_number(number.substr(0, number.size() - 1)) : std::nullopt;
  if (!value || *value <= 0 || *value > 100) {
    throw InputError("{}: '{}' is not a percentage above 0 and up to 100, such as 0.5%", flag,
                     printable(text));
  }
  return *value / 100;
}

double parse_cap(const std::string& text, std::string_view flag) {
  const std::uint64_t bytes = text.empty() ? 0 : parse_bytes(text, flag);
  if (!text.empty() && bytes == 0)
    throw InputError("{}: no task runs in 0 bytes; leave it out to have it measured", flag);
  return static_cast<double>(bytes);
}

// Records the command with this shell's folder and environment, so that it runs later as it would run here.
harvest::Command capture() {
  if (command_words.empty()) throw InputError("a COMMAND must follow --, as in: -- python side_task.py");
  const std::string& program = command_words.front();
  const auto runnable = [](const fs::path& path) {
    return access(path.c_str(), X_OK) == 0 && !fs::is_directory(path);
  };
  const std::string search = environment("PATH").value_or("/usr/bin:/bin");
  const auto has_it = [&](std::string_view folder) { return runnable(fs::path(folder) / program); };
  if (program.find('/') != std::string::npos ? !runnable(program)
                                             : std::ranges::none_of(split(search, ':'), has_it)) {
    throw InputError("cannot run '{}': no such program, or it is not executable", printable(program));
  }
  harvest::Command command{.words = command_words, .directory = fs::current_path()};
  for (char** variable = environ; *variable != nullptr; ++variable)
    command.environment.emplace_back(*variable);
  return command;
}

// "python train.py" is named train.py.
std::string default_name(const std::vector<std::string>& words) {
  const std::string program = fs::path(words[0]).filename();
  const bool script = program.starts_with("python") && words.size() > 1 && !words[1].starts_with('-');
  return script ? fs::path(words[1]).filename().string() : program;
}

// `launcher` is the user's own shell command line; `program` is added to it as one word.
std::string list_through(const std::string& launcher, const std::string& program) {
  // NOLINTNEXTLINE(bugprone-command-processor)
  FILE* pipe = popen(std::format("{} {} list --json", launcher, shell_quoted(program)).c_str(), "re");
  if (pipe == nullptr) throw Error("cannot run the launcher: {}", std::strerror(errno));
  std::string output;
  for (int byte; (byte = std::fgetc(pipe)) != EOF;) output += static_cast<char>(byte);
  if (pclose(pipe) != 0) log::warning("`{}` failed, so hosts may be missing", launcher);
  return output + '\n';
}

void add_start(CLI::App& app) {
  static std::string budget = "1%", grace = "50ms", save = "10s";
  static harvest::ManagerOptions options;
  CLI::App* start = app.add_subcommand("start", "Run this host's manager, in the foreground");
  start->add_option("--budget", budget, "How much side tasks may slow a job");
  start->add_option("--grace", grace, "How long a step may outstay its bubble before it is frozen");
  start->add_option("--save-time", save, "How long a task has to save before it is parked or ended");
  start->add_option("--tasks-per-stage", options.tasks_per_stage, "How many tasks may share a stage")
      ->check(CLI::Range(1, harvest::kMostTasksPerStage));
  static bool if_absent = false;
  start->add_flag("--if-absent", if_absent, "Do nothing if this host has a manager already");
  start->callback([] {
    options.slowdown_budget = parse_percent(budget, "--budget");
    options.grace_s = parse_seconds(grace, "--grace");
    options.save_s = parse_seconds(save, "--save-time");
    Store store(harvest::harvest_directory());
    if (if_absent && harvest::connect_in(store.directory())) return;
    harvest::run_manager(store, options);
  });
}

void add_submit(CLI::App& app) {
  static harvest::TaskSpec spec;
  static std::string mode = "iterative", memory, host_memory, step_limit = "10min";
  static bool json = false;
  CLI::App* submit = app.add_subcommand("submit", "Queue a side task, and print its id");
  submit->add_option("--name", spec.name, "What to call it");
  submit
      ->add_option("--mode", mode,
                   "iterative: it calls harvest.run; imperative: any command, frozen between bubbles")
      ->transform(CLI::IsMember({"iterative", "imperative"}, CLI::ignore_case));
  submit->add_option("--memory", memory,
                     "What it needs on the stage's device, and is killed beyond (default: measured)");
  submit->add_option("--host-memory", host_memory, "A cap on its host memory, beside a GPU");
  submit->add_option("--priority", spec.priority, "Higher goes first, and may evict lower");
  submit->add_option("--stage", spec.stage, "Only on a stage with this index")
      ->check(CLI::NonNegativeNumber)
      ->default_str("");
  submit->add_option("--step-limit", step_limit,
                     "Kill it if one step or its init takes this much bubble time");
  submit
      ->add_option("--retries", spec.retries,
                   "How often it may start over, if it must be ended and cannot resume")
      ->check(CLI::NonNegativeNumber);
  submit->add_flag("--json", json, "Print {\"id\": ...}");
  submit->footer("The command follows --, and will run in this folder with this environment.");
  submit->callback([] {
    spec.imperative = mode == "imperative";
    spec.memory_bytes = parse_cap(memory, "--memory");
    spec.host_memory_bytes = parse_cap(host_memory, "--host-memory");
    spec.step_limit_s = parse_seconds(step_limit, "--step-limit");
    const harvest::Command command = capture();
    if (spec.name.empty()) spec.name = default_name(command.words);
    Store store(harvest::harvest_directory());
    const harvest::TaskId id = store.add(spec, command);
    if (!harvest::sync_with_manager(store))
      log::warning("queued, but no manager is running; start one with `millrace harvest start`");
    print(json ? std::format("{{\"id\": {}}}\n", id) : std::format("{}\n", id));
  });
}

void add_list(CLI::App& app) {
  static bool json = false;
  static std::vector<std::string> launchers;
  static std::string program;
  CLI::App* list = app.add_subcommand("list", "Show the tasks, and why any is waiting or has stopped");
  list->add_flag("--json", json, "Print one JSON object");
  list->add_option("--via", launchers,
                   "Show other hosts through this launcher, such as 'srun --overlap'; may repeat")
      ->allow_extra_args(false)
      ->default_str("");
  list->add_option("--remote-program", program, "millrace-harvest's path on those hosts (default: as here)");
  list->callback([] {
    std::string tasks;
    if (launchers.empty()) {
      const Store store(harvest::harvest_directory());
      const bool running = harvest::sync_with_manager(store);
      tasks = harvest::task_list_json(store.tasks(), running);
    } else {
      if (program.empty()) program = fs::read_symlink("/proc/self/exe");
      for (const std::string& launcher : launchers) tasks += list_through(launcher, program);
      tasks = harvest::merge_task_lists(tasks);
    }
    print(json ? tasks + '\n' : harvest::task_list_text(tasks));
  });
}

void add_logs(CLI::App& app) {
  static harvest::TaskId id = 0;
  static bool follow = false;
  CLI::App* logs = app.add_subcommand("logs", "Print what a task has written");
  logs->add_option("ID", id)->required()->default_str("");
  logs->add_flag("-f,--follow", follow, "Keep printing until the task stops");
  logs->callback([] {
    const Store store(harvest::harvest_directory());
    for (std::streamoff shown = 0; std::ferror(stdout) == 0; usleep(200'000)) {
      const bool stopped = store.task(id).status.state == "stopped";
      std::ifstream file(store.task_folder(id) / "log", std::ios::binary);
      file.seekg(shown);
      for (char chunk[1 << 16]; file.read(chunk, sizeof chunk) || file.gcount() > 0; shown += file.gcount()) {
        print({chunk, static_cast<std::size_t>(file.gcount())});
      }
      if (stopped || !follow) break;
    }
  });
}

void add_cancel(CLI::App& app) {
  static harvest::TaskId id = 0;
  CLI::App* cancel = app.add_subcommand("cancel", "Stop a task, or take it off the queue");
  cancel->add_option("ID", id)->required()->default_str("");
  cancel->callback([] {
    Store store(harvest::harvest_directory());
    const auto stopped = [&] { return store.task(id).status.state == "stopped"; };
    if (stopped()) return log::info("task {} has already stopped", id);
    store.request_cancel(id);
    // With a shared queue the wait is bounded, because the manager may be on a host that is gone for good.
    const double until_s = store.is_shared() ? monotonic_seconds() + 30 : INFINITY;
    while (harvest::sync_with_manager(store) && !stopped() && monotonic_seconds() < until_s) usleep(50'000);
    if (!stopped()) harvest::tell_keeper(store.task_folder(id), harvest::Message::kCancel);
  });
}

void add_profile(CLI::App& app) {
  static std::string device = "cpu", limit = "60s";
  static std::uint64_t steps = 20;
  static bool json = false;
  CLI::App* profile =
      app.add_subcommand("profile", "Run a task alone for a while, to learn its step time and memory");
  profile->add_option("--device", device, "cpu or cuda:N");
  profile->add_option("--steps", steps, "Stop after this many steps")->check(CLI::Range(2, 1'000'000'000));
  profile->add_option("--time-limit", limit, "Or after this long");
  profile->add_flag("--json", json, "Print one JSON object");
  profile->footer("The command follows --.");
  profile->callback([] {
    const double limit_s = parse_seconds(limit, "--time-limit");
    Store store(harvest::harvest_directory());
    const auto [found, done, host_bytes] = harvest::profile_command(store, capture(), device, steps, limit_s);
    if (json) {
      return print(std::format(
          "{{\"steps\": {}, \"step_s\": {}, \"memory_bytes\": {:.0f}, \"host_memory_bytes\": {:.0f}}}\n",
          done, found.step_s, found.memory_bytes, host_bytes));
    }
    print(std::format("step    {}\nmemory  {} on the device, {} on the host\n",
                      found.step_s > 0
                          ? std::format("{} (median of {} steps)", format_seconds(found.step_s), done)
                          : "not measured: it took fewer than two steps through harvest.run",
                      format_bytes(found.memory_bytes), format_bytes(host_bytes)));
  });
}

// These subcommands work on Python programs, and are forwarded to the Python package.
constexpr std::array kPythonCommands = {
    std::pair{"run", "Run a training command so that its pipelines offer their bubbles, with no edit"},
    std::pair{"map",
              "Run a function over a file's lines, or a command over many files, in all stages' bubbles"}};

void forward_to_python(std::span<char*> arguments) {
  std::vector<const char*> words = {"python3", "-m", "millrace.harvest"};
  words.insert(words.end(), arguments.begin(), arguments.end());
  words.push_back(nullptr);
  execvp(words[0], const_cast<char**>(words.data()));
  log::error("`millrace harvest {}` needs python3, with Millrace's wheel: {}", arguments[0],
             std::strerror(errno));
}

void add_report(CLI::App& app) {
  static bool json = false;
  static std::string page, job;
  static harvest::Prices prices;
  CLI::App* report =
      app.add_subcommand("report", "Show bubbles, the work done in them, its cost and the saving");
  report->add_flag("--json", json, "Print one JSON object");
  report->add_option("--html", page, "Also write a page with a timeline");
  report->add_option("--job", job, "Only the stages of jobs whose name contains this");
  report->add_option("--price", prices.stage_per_hour, "An hour of one stage's device")
      ->check(CLI::PositiveNumber);
  CLI::Option* side =
      report->add_option("--side-price", prices.side_per_hour,
                         "An hour of the device that side tasks would use otherwise (default: --price)");
  side->check(CLI::NonNegativeNumber)->default_str("");
  report->add_option("--side-speed", prices.side_speed, "That device's speed, with a stage's as 1")
      ->check(CLI::PositiveNumber);
  report->callback([side] {
    if (side->count() == 0) prices.side_per_hour = prices.stage_per_hour;
    const Store store(harvest::harvest_directory());
    const bool running = harvest::sync_with_manager(store);
    std::vector<harvest::StageRecord> stages = store.stages();
    std::erase_if(stages, [](const auto& stage) { return stage.job.find(job) == std::string::npos; });
    if (stages.empty() && !job.empty())
      throw InputError("--job: no job's name contains '{}'", printable(job));
    for (harvest::StageRecord& stage : stages) stage.attached = stage.attached && running;
    std::vector<harvest::Task> tasks = store.tasks();
    for (harvest::Task& task : tasks) {
      if (!running && task.status.state != "stopped")
        task.status.state = task.status.run.empty() ? "submitted" : "parked";
    }
    const harvest::Summary summary = harvest::summarise(std::move(stages), std::move(tasks), prices);
    if (!page.empty()) write_file(page, harvest::report_page(summary));
    print(json ? harvest::report_json(summary) + '\n' : harvest::report_text(summary));
  });
}

}  // namespace
}  // namespace millrace::cli

int main(int argc, char** argv) {
  using namespace millrace::cli;
  CLI::App app("Run side tasks in the bubbles of a training or serving pipeline.", "millrace harvest");
  app.footer(
      "Examples:\n"
      "  millrace harvest start &\n"
      "  millrace harvest submit -- python side_task.py\n"
      "  millrace harvest submit --mode imperative -- xz -9 corpus.txt\n"
      "  millrace harvest report --html report.html");
  app.require_subcommand(1);
  app.option_defaults()->always_capture_default();
  for (const auto add : {add_start, add_submit, add_list, add_logs, add_cancel, add_profile, add_report})
    add(app);
  for (const auto& [name, summary] : kPythonCommands) {
    app.add_subcommand(name, summary);
    if (argc < 2 || argv[1] != std::string_view(name)) continue;
    forward_to_python({argv + 1, argv + argc});
    return 1;
  }
  char** dashes = std::find(argv + 1, argv + argc, std::string_view("--"));
  if (dashes != argv + argc) command_words.assign(dashes + 1, argv + argc);
  return run(app, static_cast<int>(dashes - argv), argv);
}
