#include "api/http.h"
#include "api/request.h"
#include "base/error.h"
#include "import/checkpoint.h"
#include "tiny_checkpoint.h"

namespace millrace::fuzz {
namespace {

fs::path tiny_gguf() {
  constexpr auto kType = model::Quantization::kF32;
  fs::path path = scratch_file("tiny.gguf", "");
  import::write_gguf(import::convert_checkpoint(save_checkpoint(tiny_checkpoint()), "tiny", kType), kType,
                     path);
  return path;
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      R"({"model":"tiny","prompt":["ab é","b"],"max_tokens":4,"stop":["b"],"n":2,"seed":1,"logit_bias":{"7":-1},"logprobs":2})",
      R"({"model":"tiny","prompt":[1,2,3],"temperature":0.5,"top_p":0.9,"stream":true,"stream_options":{"include_usage":true}})",
      R"({"model":"tiny","messages":[{"role":"user","content":[{"type":"text","text":"ab"}]}],"response_format":{"type":"json_schema",
          "json_schema":{"name":"s","schema":{"type":"object","required":["a"],"properties":{"a":{"type":"string","pattern":"a+"},
          "b":{"type":"array","items":{"$ref":"#"},"maxItems":2},"c":{"anyOf":[{"enum":[1]},{"type":"integer","minimum":3}]}}}}}})",
      R"({"model":"tiny","messages":[{"role":"user","content":"a"},{"role":"assistant","tool_calls":[{"id":"1","type":"function",
          "function":{"name":"f","arguments":"{}"}}]},{"role":"tool","tool_call_id":"1","content":"b"}],"tool_choice":"required",
          "tools":[{"type":"function","function":{"name":"f","parameters":{"type":"object"}}}]})",
  };
}

void feed(std::string_view bytes) {
  static const text::TextModel kText(tiny_gguf());
  const bool chat = bytes.find("messages") != std::string_view::npos;
  try {
    api::parse_request(chat ? api::Endpoint::kChat : api::Endpoint::kCompletions, bytes, kText,
                       {.model = "tiny"}, 4096);
  } catch (const api::Refusal& refusal) {
    throw InputError("{}", refusal.json());
  } catch (const Error& error) {
    throw std::logic_error(error.what());  // The server answers only a Refusal with a status.
  }
}

}  // namespace millrace::fuzz
