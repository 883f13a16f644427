#include "coordinator/doctor.h"

#include <format>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "cli/command.h"

namespace millrace::cli {
namespace {

struct DoctorFlags {
  std::string join = "127.0.0.1:7070";
  std::string model;
  bool json = false;
};

void doctor(const DoctorFlags& flags) {
  bool healthy = true;
  Json findings = Json::array();
  for (const auto& [ok, subject, detail] :
       coordinator::examine(wire::Address::parse(flags.join, "--join"), flags.model)) {
    healthy &= ok;
    findings.push_back({{"ok", ok}, {"subject", subject}, {"detail", detail}});
    if (!flags.json) print(std::format("{:<6}{:<13}{}\n", ok ? "ok" : "WRONG", subject, printable(detail)));
  }
  if (flags.json) print(dump_json({{"ok", healthy}, {"findings", findings}}, 2) + "\n");
  if (!healthy) throw CLI::RuntimeError(1);
}

const Command kDoctor(14, [](CLI::App& millrace) {
  const auto flags = std::make_shared<DoctorFlags>();
  CLI::App& app =
      *millrace.add_subcommand("doctor", "Find the link, port, token, version or model that is wrong");
  app.add_option("--join", flags->join, "The coordinator's cluster port")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_option("--model", flags->model, "A GGUF on this machine to compare with the cluster's");
  app.add_flag("--json", flags->json, "Print one JSON object");
  app.footer(
      "Example, on the machine that cannot join:\n  MILLRACE_TOKEN=... millrace doctor --join "
      "desk.local:7070");
  app.callback([flags] { doctor(*flags); });
});

}  // namespace
}  // namespace millrace::cli
