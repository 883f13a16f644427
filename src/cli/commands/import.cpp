#include "import/import.h"

#include <nlohmann/json.hpp>

#include <memory>

#include "base/json.h"
#include "cli/command.h"
#include "model/embedding_model.h"
#include "model/model_file.h"

namespace millrace::cli {
namespace {

struct ImportFlags {
  std::string model;
  std::string quantization;
  bool json = false;
};

void run_import(const ImportFlags& flags) {
  const fs::path path = import::prepare_model(flags.model, model::optional_quantization(flags.quantization));
  if (!flags.json) return print(path.string() + '\n');
  if (model::embedding_kind(path)) {
    const model::EmbeddingModel model(path);
    return print(dump_json({{"path", path.string()},
                            {"family", model.metadata.text("general.architecture")},
                            {"width", model.width},
                            {"context", model.context},
                            {"weight_bytes", model.file.size()}}) +
                 '\n');
  }
  const model::Shape shape = model::ModelFile(path).shape();
  print(dump_json({{"path", path.string()},
                   {"family", shape.traits.architecture},
                   {"layers", shape.layers},
                   {"width", shape.traits.width},
                   {"vocabulary", shape.vocabulary},
                   {"context", shape.context},
                   {"weight_type", shape.weight_type},
                   {"weight_bytes", shape.weight_bytes()}}) +
        '\n');
}

const Command kImport(70, [](CLI::App& app) {
  const auto flags = std::make_shared<ImportFlags>();
  CLI::App* command =
      app.add_subcommand("import", "Download and convert a model ahead of time, and print its GGUF file");
  command->add_option("MODEL", flags->model, "A Hugging Face name, a folder of safetensors or a GGUF file")
      ->required();
  command->add_option("--quantize", flags->quantization,
                      "Store weights as f32, f16, q8_0 or q4_0 (default: f16; a GGUF stays as it is)");
  command->add_flag("--json", flags->json, "Print the path and the model's dimensions as JSON");
  command->footer(
      "Examples:\n  millrace import HuggingFaceTB/SmolLM2-135M-Instruct --quantize q8_0\n  millrace import "
      "Qwen/Qwen3-8B-GGUF:Q4_K_M");
  command->callback([flags] { run_import(*flags); });
});

}  // namespace
}  // namespace millrace::cli
