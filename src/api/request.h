#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/events.h"
#include "api/fields.h"
#include "api/http.h"
#include "api/options.h"
#include "text/text_model.h"

// A request in no protocol's terms, and the parts of reading one that protocols share. Nothing here touches a
// socket, and any thread may call it. A bad request throws Refusal.
namespace millrace::api {

// The most messages in a request, and the most parts in one message.
inline constexpr std::size_t kMaxMessages = 32768;
inline constexpr int kMaxLogprobs = 20;

// The model, server options and caller that apply while a request is read.
struct Setting {
  const text::TextModel& text;
  const Options& options;
  int context_tokens;
  std::string key_name;
  std::string model_name;  // The model's name as the request gives it, or else the model's own name.
};

struct Prompt {
  std::vector<Token> tokens;
  int max_tokens = 1;     // This is 0 only for a request that just scores the prompt.
  std::string echo;       // Text that leads the reply.
  int system_tokens = 0;  // As in coordinator::Generation.
};

// A request that has been checked and tokenized, and is ready to run.
struct Request {
  std::string id;  // The reply carries it, and /requests shows it.
  std::string model;
  std::vector<Prompt> prompts;
  int choices_per_prompt = 1;
  sample::Params sampling;
  bool scores_prompts = false;
  bool ignores_eos = false;
  std::vector<Token> stop_tokens;
  // Only requests of one group share a cached prefix. A request without a group shares none.
  std::optional<std::string> cache_group;
  bool stream = false;
  int priority = 0;

  // What the prompt was written from. It is kept only if it is long, and may be cached.
  std::shared_ptr<const text::Conversation> conversation;
  text::ReplyFormat format;
  std::string schema_field;  // The field of the request that an error names if the grammar is refused.
  std::optional<grammar::Matcher> grammar;  // The reply's grammar, once compile_grammar() has compiled it.
  std::vector<std::uint32_t> first_mask;  // The mask for the first token, if the grammar is always enforced.

  std::function<std::unique_ptr<ReplyWriter>(const Request&)> make_writer;
  std::string answer;  // The JSON to answer with, for a request that needs no model and so has no writer.
};

// Reads the request's priority. As in vLLM, the lowest number goes first.
int read_priority(const Field& body);

// Reads what all protocols share: the model, sampling, stops, streaming and the use of the cache.
Request begin_request(const Field& body, const Setting& setting, const Field& stops);

// `max_tokens` is cut down to what the context has left. `source` is what an error names.
void add_prompt(Request& request, std::vector<Token> tokens, int max_tokens, const Field& source,
                const Setting& setting);
void add_conversation(Request& request, text::Conversation conversation, int max_tokens, const Field& source,
                      const Setting& setting);
// Makes the refusal of a prompt that is too long, in words that agents recognise, so that they shorten the
// conversation.
Refusal too_long(std::int64_t prompt_tokens, int context_tokens, const std::string& field);

// Refuses a body in which a member named in the object `neutral` has a different value than it has there.
void refuse_unsupported(const Field& body, const Json& neutral);

Token read_token(const Field& id, const Setting& setting);
std::shared_ptr<const Json> read_schema(const Field& schema, const Setting& setting);
std::shared_ptr<const Json> any_object_schema();
std::string read_effort(const Field& effort);
std::vector<Field> read_tool_list(const Field& tools, const Setting& setting);
// `tool` has a name, and may have a description, be strict, and have its loading deferred.
void add_tool(text::Conversation& conversation, const Field& tool, const Field& parameters,
              const Setting& setting, const std::string& name_prefix = {});
// Returns the text that tells the model of a deferred tool, for the place in the conversation where the
// client loads it. The head of the prompt then stays as it was, and so does the cached prefix.
std::string announce_tool(text::Tool& tool);
// Tools that run on their maker's servers are left out, but a request that has no others cannot be honoured.
[[noreturn]] void refuse_hosted_tool(const Field& tool);
// Applies the request's tool choice. `mode` is auto, none or required. If `names` is given, only those tools
// may be called.
void choose_tools(text::Conversation& conversation, const Field& choice, const std::string& mode,
                  const std::optional<std::vector<std::string>>& names = {});
// Adds `message`, or joins it to the last message if that has the same role and is not a tool's result.
void add_or_join(text::Conversation& conversation, text::Message message);

void compile_grammar(Request& request, const text::TextModel& text);

}  // namespace millrace::api
