#include <nlohmann/json.hpp>

#include <thread>

#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace millrace::cli {
namespace {

constexpr std::uint64_t kLargestBatchFile = 99'000'000;
// How long to wait for an unreachable server. A server that is restarted resumes its batches.
constexpr double kAbsenceS = 3600;

struct BatchFlags {
  bench::ServerAddress address;
  fs::path input;
  fs::path output;
  std::string resume;
  bool json = false;
};

// Returns the endpoint that the first line names, or the chat endpoint. A bad line is no error here, because
// the server checks every line and names the wrong ones.
std::string endpoint_of(std::string_view text) {
  text = trim(text);
  const Json first = Json::parse(text.substr(0, text.find('\n')), nullptr, false);
  return first.contains("url") && first["url"].is_string() ? first["url"].get<std::string>()
                                                           : "/v1/chat/completions";
}

Json submit_batch(bench::Client& client, const fs::path& input) {
  const std::string text = read_text(input, kLargestBatchFile);
  const Json file = parse_json(client.upload("/v1/files", input.filename(), "batch", text), "/v1/files");
  Json batch = parse_json(client.post("/v1/batches", dump_json({{"input_file_id", file.at("id")},
                                                                {"endpoint", endpoint_of(text)},
                                                                {"completion_window", "24h"}})),
                          "/v1/batches");
  if (batch.at("status") != "failed") return batch;
  std::vector<std::string> faults;
  for (const Json& fault : batch.at("errors").at("data")) {
    faults.push_back(std::format("{}{}: {}", input.string(),
                                 fault.at("line").is_null() ? "" : ", line " + fault.at("line").dump(),
                                 bench::error_message(fault)));
  }
  throw InputError("{}", join(faults, " "));
}

std::string get_patiently(bench::Client& client, const std::string& path) {
  const double since_s = monotonic_seconds();
  for (bool warned = false;; std::this_thread::sleep_for(std::chrono::seconds(1))) {
    try {
      return client.get(path);
    } catch (const bench::Unreachable& error) {
      if (monotonic_seconds() > since_s + kAbsenceS) throw;
      if (!std::exchange(warned, true)) log::warning("{}; waiting for the server", error.what());
    }
  }
}

Json await_end(bench::Client& client, Json batch) {
  const auto done = [&] {
    return batch.at("request_counts").value("completed", 0.0) +
           batch.at("request_counts").value("failed", 0.0);
  };
  const double first_done = done();
  const double start_s = monotonic_seconds();
  Progress progress("Batch");
  std::string obstacle;
  while (batch.at("status") != "completed" && batch.at("status") != "cancelled" &&
         batch.at("status") != "failed") {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    batch = parse_json(get_patiently(client, "/v1/batches/" + batch.value("id", "")), "/v1/batches");
    const Json errors = batch.value("errors", Json());
    const std::string latest = errors.is_object() ? bench::error_message(errors.at("data").at(0)) : "";
    if (latest != obstacle && !latest.empty()) log::warning("{}", latest);
    obstacle = latest;
    const double total = batch.at("request_counts").value("total", 0.0);
    const double left_s = (total - done()) * (monotonic_seconds() - start_s) / (done() - first_done);
    progress.update(done() / total,
                    std::format("{} of {}{}", done(), total,
                                done() > first_done ? ", " + format_seconds(left_s) + " left" : ""));
  }
  return batch;
}

void run_batch(const BatchFlags& flags) {
  if (flags.input.empty() == flags.resume.empty()) throw InputError("give either FILE.jsonl or --resume ID");
  if (flags.output.empty() && flags.input.empty()) throw InputError("--resume needs -o");
  const fs::path output =
      flags.output.empty() ? fs::path(flags.input).replace_extension(".results.jsonl") : flags.output;
  if (std::error_code absent; fs::equivalent(flags.input, output, absent))
    throw InputError("-o names the input, {}", output.string());
  check_writable(output);  // Fail now, and not after hours of work.
  bench::Client client(flags.address);
  Json batch = flags.resume.empty() ? submit_batch(client, flags.input)
                                    : parse_json(client.get("/v1/batches/" + flags.resume), "/v1/batches");
  log::info(
      "the batch goes on if this command is stopped; `millrace batch --resume {} -o FILE` then gets its "
      "results",
      printable(batch.value("id", "")));
  batch = await_end(client, std::move(batch));
  AtomicFile results(output);
  for (const char* key : {"output_file_id", "error_file_id"}) {
    if (batch.at(key).is_string())
      results.write(get_patiently(client, std::format("/v1/files/{}/content", batch.value(key, ""))));
  }
  results.commit();
  const Json& counts = batch.at("request_counts");
  print(flags.json ? dump_json(batch) + '\n'
                   : std::format("{} of {} requests were answered; the results are in {}\n",
                                 counts.value("completed", 0), counts.value("total", 0), output.string()));
  if (counts.at("completed") != counts.at("total") || batch.at("status") != "completed")
    throw CLI::RuntimeError(1);
}

const Command kBatch(33, [](CLI::App& app) {
  const auto flags = std::make_shared<BatchFlags>();
  CLI::App& command = *app.add_subcommand("batch", "Run a file of requests in a server's idle time");
  command.add_option("FILE", flags->input, "A request on each line, in OpenAI's batch format");
  command.add_option("-o,--output", flags->output,
                     "For the results, the failed ones last (default: FILE.results.jsonl)");
  command.add_option("--resume", flags->resume, "Wait for a batch that is already running")->type_name("ID");
  add_server_flags(command, flags->address);
  command.add_flag("--json", flags->json, "Print the batch as JSON");
  command.footer(
      "The exit status is 1 unless every request was answered.\n\nExample:\n  millrace batch questions.jsonl "
      "-o answers.jsonl");
  command.callback([flags] { run_batch(*flags); });
});

}  // namespace
}  // namespace millrace::cli
