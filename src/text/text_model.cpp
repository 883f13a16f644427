#include "text/text_model.h"

#include "base/error.h"
#include "base/log.h"

namespace millrace::text {
namespace {

sample::Params sampling_of(const model::Metadata& metadata) {
  const auto number = [&](const char* name, float otherwise, float least, float most) {
    const std::string key = std::format("general.sampling.{}", name);
    const float value = metadata.number(key, otherwise);
    if (!(value >= least && value <= most))
      metadata.refuse(key, std::format("must be from {} to {}", least, most));
    return value;
  };
  return {.temperature = number("temp", 1, 0, 100),
          .top_p = number("top_p", 1, 0, 1),
          .top_k = std::max(0, static_cast<int>(number("top_k", 0, -1, 1e9F))),
          .min_p = number("min_p", 0, 0, 1),
          .repetition_penalty = number("penalty_repeat", 1, 0.01F, 100)};
}

}  // namespace

TextModel::TextModel(const model::ModelFile& model, const std::string& chat_template)
    : format_(choose_chat_format(model.metadata(), chat_template)),
      tokenizer_(model, format_.source + format_.source_with_tools + "<tool_response></tool_response>"),
      sampling_(sampling_of(model.metadata())) {
  try {
    chat_ = std::make_unique<ChatTemplate>(format_, tokenizer_);
  } catch (const InputError& error) {
    if (!chat_template.empty()) throw;
    chat_problem_ = std::format("{}. Start the server with --chat-template and one of {}, or a Jinja file",
                                error.what(), chat_format_names());
    log::warning("Chat is off: {}", chat_problem_);
  }
}

const ChatTemplate& TextModel::chat() const {
  if (!chat_) throw InputError("{}", chat_problem_);
  return *chat_;
}

}  // namespace millrace::text
