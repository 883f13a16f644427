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

void add_draft_flags(CLI::App& command, ModelFlags& flags) {
  command.option_defaults()->group("Drafts");
  command
      .add_option("--draft", flags.draft,
                  "A small model with the same tokenizer, which proposes the next tokens")
      ->type_name("MODEL");
  command.add_option("--draft-quantize", flags.draft_quantize, "As --quantize, for that model")
      ->needs("--draft");
  command.add_option("--draft-device", flags.drafting.device, "Where it runs, on the coordinator's machine")
      ->needs("--draft")
      ->capture_default_str();
  command.add_option("--draft-threads", flags.drafting.threads, "For it (default: half the cores, up to 4)")
      ->needs("--draft")
      ->check(CLI::Range(1, 512));
  command.add_flag_callback(
      "--no-speculation", [&flags] { flags.cluster.scheduling.max_drafts = 0; },
      "Send no drafts: from repeats, an MTP layer or --draft");
}

}  // namespace

void add_model_flags(CLI::App& command, ModelFlags& flags) {
  command.add_option("--quantize", flags.quantize,
                     "f32, f16, q8_0 or q4_0 (default: a GGUF as it is, else f16)");
  command
      .add_option("--context", flags.cluster.context_tokens,
                  "Tokens in a request (default: the model's, as far as memory and speed allow)")
      ->check(CLI::Range(2, kMaxContextTokens));
  command.add_option("--kv-type", flags.cluster.kv_type, "How KV is stored")
      ->transform(CLI::IsMember({"auto", "f32", "f16", "q8_0"}, CLI::ignore_case))
      ->capture_default_str();
  command.add_option("--chat-template", flags.chat_template,
                     "A built-in chat format or a Jinja file (default: the model's)");
  command.add_option("--alias", flags.aliases, "Another name for the model; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  command.add_flag("--truncate-embeddings", flags.passages.truncates,
                   "Cut a text that is too long to embed or rerank, instead of refusing it");
  command.add_flag("--allow-raw-token-ids", flags.passages.takes_raw_tokens,
                   "Embed token ids that lack the model's own start or end token");
  add_plan_flags(command, flags.cluster);
  add_draft_flags(command, flags);
}

ModelFlags ModelFlags::for_other() const {
  ModelFlags flags{
      .quantize = quantize, .passages = passages, .cluster = cluster, .stays_on_hub = stays_on_hub};
  flags.cluster.forced_plan.clear();
  flags.cluster.context_is_flexible = true;
  return flags;
}

ModelFlags ModelFlags::with(const Settings& settings) const {
  ModelFlags flags = *this;
  CLI::App table("a model");
  table.add_option("--source", flags.source);
  table.add_option("--name", flags.name);
  add_model_flags(table, flags);
  apply_settings(table, settings);
  if (flags.name.empty()) flags.name = flags.source;
  if (settings.values.contains("context")) flags.cluster.context_is_flexible = false;
  return flags;
}

}  // namespace millrace::cli
