#include "engine/stage.h"
#include "model/model_file.h"

namespace millrace::engine {

KvType resolve_kv_type(KvType type, const model::ModelFile& model) {
  return resolve_kv_type(type, model.shape());
}

std::unique_ptr<Engine> load(const model::ModelFile& model, const Options& options) {
  const WeightSource source{model.shape(), [&](const std::string& name) { return model.find(name); },
                            [&](const model::Tensor& tensor, std::uint64_t offset, std::span<char> out) {
                              model.read(tensor, offset, out);
                            }};
  return std::make_unique<Stage>(source, options);
}

}  // namespace millrace::engine
