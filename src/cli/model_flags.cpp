#include "cli/model_flags.h"

#include "cli/group_flag.h"

namespace millrace::cli {
namespace {

void add_plan_flags(CLI::App& command, coordinator::Options& options) {
  command.option_defaults()->group("Planning and scheduling");
  command
      .add_option_function<std::string>(
          "--objective",
          [&options](const std::string& name) { options.objective = plan::kObjectives.at(name); },
          "Plan for many streams, for one, or for one among the plans that are near the best for many")
      ->transform(CLI::IsMember({"balanced", "throughput", "latency"}, CLI::ignore_case))
      ->default_str("balanced");
  add_group_flag(command, options.group_size);
  command.add_option("--plan", options.forced_plan, "Force this layout, by worker name")->type_name("LAYOUT");
  command
      .add_option_function<std::string>(
          "--activations",
          [&options](const std::string& bits) {
            options.activation_bits = bits == "auto" ? 0 : std::stoi(bits);
          },
          "Bits for each value sent between stages; auto rounds on slow links")
      ->check(CLI::IsMember({"auto", "32", "16", "8"}))
      ->default_str("32");
  command.add_flag_callback(
      "--no-prefix-cache", [&options] { options.scheduling.prefix_cache = false; },
      "Keep no KV once a request has ended");
  command
      .add_option("--batch-stretch", options.scheduling.max_batch_stretch,
                  "The most times that batch work may lengthen a stream's token gaps")
      ->check(CLI::Range(1.0, 100.0))
      ->capture_default_str();
  command.add_option("--max-requests", options.max_requests, "Running and waiting; past it, 429")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
}

void add_draft_flags(CLI::App& command, server::ModelSettings& model) {
  command.option_defaults()->group("Drafts");
  command
      .add_option("--draft", model.draft,
                  "A small model with the same tokenizer, which proposes the next tokens")
      ->type_name("MODEL");
  command.add_option("--draft-quantize", model.draft_quantize, "As --quantize, for that model")
      ->needs("--draft");
  command.add_option("--draft-device", model.draft_device, "Where it runs, on the coordinator's machine")
      ->needs("--draft")
      ->capture_default_str();
  command.add_option("--draft-threads", model.draft_threads, "For it (default: half the cores, up to 4)")
      ->needs("--draft")
      ->check(CLI::Range(1, 512));
  command.add_flag_callback(
      "--no-speculation", [&model] { model.cluster.scheduling.max_drafts = 0; },
      "Send no drafts: from repeats, an MTP layer or --draft");
}

}  // namespace

void add_model_flags(CLI::App& command, server::ModelSettings& model) {
  command.add_option("--quantize", model.quantize,
                     "f32, f16, q8_0 or q4_0 (default: a GGUF as it is, else f16)");
  command
      .add_option("--context", model.cluster.context_tokens,
                  "Tokens in a request (default: the model's, as far as memory and speed allow)")
      ->check(CLI::Range(2, server::kMaxContextTokens));
  command.add_option("--kv-type", model.cluster.kv_type, "How KV is stored")
      ->transform(CLI::IsMember({"auto", "f32", "f16", "q8_0"}, CLI::ignore_case))
      ->capture_default_str();
  command.add_option("--chat-template", model.chat_template,
                     "A built-in chat format or a Jinja file (default: the model's)");
  command.add_option("--alias", model.aliases, "Another name for the model; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  command.add_flag("--truncate-embeddings", model.passages.truncates,
                   "Cut a text that is too long to embed or rerank, instead of refusing it");
  command.add_flag("--allow-raw-token-ids", model.passages.takes_raw_tokens,
                   "Embed token ids that lack the model's own start or end token");
  add_plan_flags(command, model.cluster);
  add_draft_flags(command, model);
}

server::ModelSettings inherited_from(const server::ModelSettings& first) {
  server::ModelSettings model{.quantize = first.quantize,
                              .passages = first.passages,
                              .cluster = first.cluster,
                              .stays_on_hub = first.stays_on_hub};
  model.cluster.forced_plan.clear();
  model.cluster.context_is_flexible = true;
  return model;
}

server::ModelSettings with_settings(server::ModelSettings defaults, const Settings& settings) {
  server::ModelSettings model = std::move(defaults);
  CLI::App table("a model");
  table.add_option("--source", model.source);
  table.add_option("--name", model.name);
  add_model_flags(table, model);
  apply_settings(table, settings);
  if (model.name.empty()) model.name = model.source;
  if (settings.values.contains("context")) model.cluster.context_is_flexible = false;
  return model;
}

}  // namespace millrace::cli
