// vLLM's /tokenize and /detokenize. llama.cpp's name for the text, "content", is taken too.
#include <nlohmann/json.hpp>

#include "api/protocols/protocols.h"

namespace millrace::api {

Setting without_context(const Setting& setting) {
  return {setting.text, setting.options, static_cast<int>(setting.options.limits.counted_tokens),
          setting.key_name, setting.model_name};
}

Request answered(const Json& answer) {
  Request request;
  request.answer = dump_json(answer);
  return request;
}

Request tokenize(const Field& body, const Setting& setting) {
  Request request = begin_request(body, setting, body["stop"]);
  const Setting roomy = without_context(setting);
  std::vector<Token> tokens;
  if (body["messages"]) {
    add_conversation(request, read_chat(body, setting), 1, body["messages"], roomy);
    tokens = std::move(request.prompts[0].tokens);
  } else {
    const Field text = body[body["content"] ? "content" : "prompt"];
    const bool add_special =
        body["content"] ? body["add_special"].flag() : body["add_special_tokens"].flag(true);
    tokens = setting.text.tokenizer().encode(
        text.text(), {.add_special = add_special, .most = setting.options.limits.counted_tokens});
    if (std::ssize(tokens) >= roomy.context_tokens)
      throw too_long(std::ssize(tokens), roomy.context_tokens, text.path());
  }
  return answered({{"count", tokens.size()}, {"max_model_len", setting.context_tokens}, {"tokens", tokens}});
}

Request detokenize(const Field& body, const Setting& setting) {
  std::ignore = begin_request(body, setting, body["stop"]);
  std::ignore = body["tokens"].json();
  std::vector<Token> tokens;
  for (const Field& id : body["tokens"].items(setting.options.limits.counted_tokens))
    tokens.push_back(read_token(id, setting));
  const std::string text = setting.text.tokenizer().decode(tokens);
  return answered({{"prompt", text}, {"content", text}});
}

}  // namespace millrace::api
