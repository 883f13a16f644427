#include "text/reply_reader.h"

#include <nlohmann/json.hpp>

#include "base/system.h"
#include "base/text.h"
#include "text/utf8.h"

namespace millrace::text {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
// A parser may fail while the reply ends inside a marker, which is taken to be at most this long.
constexpr std::size_t kLongestMarkerBytes = 48;
// A parser always starts from the reply's beginning. So once a reply is longer than kLongReplyBytes, the next
// parse is put off for kRestFactor times as long as the last one took.
constexpr std::size_t kLongReplyBytes = 4096;
constexpr double kRestFactor = 100;
constexpr std::size_t kMostCallsInReasoning = 32;

std::string_view without_last(std::string_view text, std::string_view characters) {
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

std::string_view without_first_blanks(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(kBlanks)));
}

// Extends `given` to equal `certain`, and returns what was added. Adds nothing unless `certain` starts with
// `given`.
std::string_view advance(std::string& given, std::string_view certain) {
  if (!certain.starts_with(given)) return {};
  certain.remove_prefix(given.size());
  given += certain;
  return certain;
}

}  // namespace

ReplyReader::ReplyReader(const ReplyFormat& format, const Tokenizer& tokenizer)
    : format_(format), tokenizer_(tokenizer), detokenizer_(format.stops, format.drop_leading_space) {
  if (!format.forms[0].parser) return;
  for (std::string_view rest = format.opening; !rest.empty();) {
    const AddedToken* added = tokenizer.added().at_start_of(rest);
    const std::string_view piece = rest.substr(0, added != nullptr ? added->spelling.size() : 1);
    reply_.append(piece, added != nullptr ? added->token : chat::kSomeText);
    rest.remove_prefix(piece.size());
  }
  fitted_bytes_ = opening_bytes_ = reply_.bytes.size();
  // A message that the reply continues is not given out again.
  const chat::Message begun = parse(End::kNotYet);
  given_.reasoning = without_first_blanks(begun.reasoning);
  given_.content =
      trim(begun.reasoning).empty() ? std::string_view(begun.content) : without_first_blanks(begun.content);
}

std::string ReplyReader::piece_of(Token token) const {
  if (token >= tokenizer_.size()) return {};  // A model's head may be wider than its vocabulary.
  return format_.visible.contains(token) ? tokenizer_.spelling(token) : tokenizer_.piece(token);
}

void ReplyReader::push(Token token) {
  reply_.append(piece_of(token), token);
  if (format_.forms[0].parser) replace_broken_characters(false);
}

// Replaces bytes that are not valid UTF-8, since neither parsers nor JSON can take them.
void ReplyReader::replace_broken_characters(bool complete) {
  std::string rest = reply_.bytes.substr(whole_bytes_);
  std::string characters;
  take_characters(rest, characters, complete);
  reply_.bytes.replace(whole_bytes_, std::string::npos, characters + rest);
  if (const std::size_t added = reply_.bytes.size() - reply_.starts.size(); added > 0)
    reply_.starts.insert(reply_.starts.begin() + static_cast<std::ptrdiff_t>(whole_bytes_) + 1, added, -1);
  whole_bytes_ += characters.size();
}

// Whether the parser may have failed only because the reply ends inside a marker. Not every length of the
// reply has been parsed, so the lengths just before its end are tried now.
bool ReplyReader::may_be_in_a_marker() {
  const std::size_t length = reply_.bytes.size();
  if (length < fitted_bytes_ + kLongestMarkerBytes) return true;
  if (unfit_bytes_ > fitted_bytes_) return false;
  for (chat::ReplyText start = reply_; start.bytes.size() + kLongestMarkerBytes > length + 1;) {
    start.bytes.pop_back();
    start.starts.pop_back();
    if (!format_.forms[0].parser->parse(start, false, false).fits) continue;
    fitted_bytes_ = start.bytes.size();
    return true;
  }
  unfit_bytes_ = length;
  return false;
}

void ReplyReader::type_arguments(std::vector<chat::ToolCall>& calls) {
  for (chat::ToolCall& call : calls) {
    static const Json kAnything = true;
    const auto schema = format_.parameters.find(call.name);
    ArgumentTyper& typer =
        typers_
            .try_emplace(call.name, schema != format_.parameters.end() ? *schema->second : kAnything,
                         format_.forms[0].shape.python)
            .first->second;
    if (!call.written.empty()) call.arguments = typer.json_of(call);
  }
}

// Parses the reply as if its reasoning had been empty and closed, and its bytes from `begin` to `end` had
// followed.
chat::ChatParser::Parsed ReplyReader::parse_as_calls(std::size_t reasoning_start, std::size_t begin,
                                                     std::size_t end, bool complete) const {
  const chat::ChatParser& parser = *format_.forms[0].parser;
  chat::ReplyText text;
  text.append(reply_, 0, reasoning_start);
  text.append(parser.reasoning_end());
  text.append(reply_, begin, end);
  chat::ChatParser::Parsed parsed = parser.parse(text, complete, false);
  parsed.fits &= trim(parsed.message.content).empty();
  return parsed;
}

// Whether calls found in the reasoning name callable tools and fit their schemas. No grammar has checked such
// calls.
bool ReplyReader::are_deliverable(std::vector<chat::ToolCall>& calls) {
  type_arguments(calls);
  const auto& callable = format_.forms[0].shape.tools;
  return !calls.empty() && std::ranges::all_of(calls, [&](const chat::ToolCall& call) {
    const auto tool = callable.find(call.name);
    const std::optional<Json> arguments = try_parse_json(call.arguments);
    if (tool == callable.end() || !arguments) return false;
    return tool->second == nullptr || grammar::Validator(*tool->second).admits({}, *arguments);
  });
}

// A call inside the reasoning is normally not meant to be made. But a model that ends its reply with whole
// calls has forgotten to close the reasoning, and does mean them. So text that may yet turn out to be such
// calls is kept out of the reasoning.
void ReplyReader::find_calls_in_reasoning(chat::ChatParser::Parsed& parsed, End end) {
  const auto [start, finish] = *parsed.last_reasoning;
  const std::string_view bytes = std::string_view(reply_.bytes).substr(0, finish);
  const auto end_reasoning_at = [&](std::size_t place) {
    std::string& reasoning = parsed.message.reasoning;
    reasoning.resize(reasoning.size() - std::min(reasoning.size(), finish - place));
  };
  std::set<std::size_t> places;
  // The offset of an incomplete call opening at the end of the reasoning, or `finish` if there is none.
  std::size_t unfinished = finish;
  for (const std::string& opening : format_.forms[0].parser->call_openings()) {
    const std::size_t first = std::max({start, opening_bytes_, mere_reasoning_bytes_});
    for (std::size_t at = first; (at = bytes.find(opening[0], at)) != std::string::npos; ++at) {
      if (bytes.substr(at).starts_with(opening)) {
        places.insert(at);
      } else if (opening.starts_with(bytes.substr(at))) {
        unfinished = std::min(unfinished, at);
      }
    }
  }
  while (places.size() > kMostCallsInReasoning) places.erase(places.begin());
  const std::size_t length = reply_.bytes.size();
  for (const std::size_t place : places) {
    chat::ChatParser::Parsed rest = parse_as_calls(start, place, length, end == End::kWhole);
    if (end == End::kWhole) {
      if (!rest.fits || !are_deliverable(rest.message.calls)) continue;
      parsed.message.calls = std::move(rest.message.calls);
      return end_reasoning_at(place);
    }
    if (rest.fits || length < place + kLongestMarkerBytes ||
        parse_as_calls(start, place, length - kLongestMarkerBytes, false).fits)
      return end_reasoning_at(place);
    mere_reasoning_bytes_ = place + 1;
  }
  if (end == End::kNotYet) end_reasoning_at(unfinished);
}

chat::Message ReplyReader::parse(End end) {
  const bool complete = end != End::kNotYet;
  chat::ChatParser::Parsed parsed = format_.forms[0].parser->parse(reply_, complete, false);
  if (parsed.last_reasoning && !format_.parameters.empty() && end != End::kCutOff)
    find_calls_in_reasoning(parsed, end);
  if (format_.forms.size() > 1 && parsed.message.calls.empty()) {
    parsed = format_.forms[1].parser->parse(reply_, complete, false);
    if (!complete) parsed.message.content.clear();  // The content may yet turn out to be a call.
    return parsed.message;
  }
  if (parsed.fits) fitted_bytes_ = reply_.bytes.size();
  if (parsed.fits || !parsed.message.calls.empty() || !given_.calls.empty()) return parsed.message;
  if (!complete && may_be_in_a_marker()) return parsed.message;
  // What only looked like a call is text, and so is a reply in a form that the parser does not know.
  chat::ChatParser::Parsed as_text = format_.forms[0].parser->parse(reply_, complete, true);
  if (!as_text.message.content.empty() || !as_text.message.reasoning.empty() || !complete ||
      !given_.content.empty())
    return as_text.message;
  return {.content = as_text.fits
                         ? ""
                         : reply_.bytes.substr(given_.reasoning.empty() ? opening_bytes_ : fitted_bytes_)};
}

void ReplyReader::read(Delta& delta, End end) {
  const bool complete = end != End::kNotYet;
  if (!format_.forms[0].parser) {
    detokenizer_.push(reply_.bytes, delta.text);
    reply_.bytes.clear();
    reply_.starts.clear();
  } else if (const double start_s = monotonic_seconds(); complete || start_s >= next_parse_s_) {
    replace_broken_characters(complete);
    chat::Message message = parse(end);
    type_arguments(message.calls);
    const std::string_view reasoning = trim(message.reasoning);
    delta.reasoning += advance(given_.reasoning, reasoning);
    // The white space that sets text apart from reasoning or a call belongs to neither.
    std::string_view text =
        reasoning.empty() ? std::string_view(message.content) : without_first_blanks(message.content);
    if (!complete || !message.calls.empty()) text = without_last(text, kBlanks);
    detokenizer_.push(advance(given_.content, text), delta.text);
    if (!message.calls.empty()) detokenizer_.finish(delta.text);
    has_spare_call_ |= format_.ends_with_first_call && message.calls.size() > 1;
    if (has_spare_call_) message.calls.resize(1);
    if (!detokenizer_.stopped()) give_calls(message.calls, delta, has_spare_call_ ? End::kWhole : end);
    if (reply_.bytes.size() > kLongReplyBytes)
      next_parse_s_ = start_s + kRestFactor * (monotonic_seconds() - start_s);
  }
  if (complete) detokenizer_.finish(delta.text);
}

void ReplyReader::give_calls(std::vector<chat::ToolCall>& calls, Delta& delta, End end) {
  for (int index = std::max(0, this->calls() - 1); index < std::ssize(calls); ++index) {
    chat::ToolCall& call = calls[index];
    const bool is_open = index + 1 == std::ssize(calls) && end == End::kNotYet;
    if (call.arguments.size() < 2 && (index + 1 < std::ssize(calls) || end == End::kWhole))
      call.arguments = "{}";
    // The parser adds closing quotes and brackets to an unfinished call, so those are held back. A call is
    // not given out until its arguments have begun, since its name so far may be only the start of another
    // tool's name.
    const std::string_view certain = is_open ? without_last(call.arguments, "\"]} \t\r\n") : call.arguments;
    if (index == this->calls()) {
      if (is_open && certain.size() < 2) return;
      given_.calls.emplace_back();
      delta.calls.push_back({index, call.name});
    }
    const std::string_view more = advance(given_.calls[index].arguments, certain);
    if (more.empty()) continue;
    if (delta.calls.empty() || delta.calls.back().index != index) delta.calls.push_back({index});
    delta.calls.back().arguments += more;
  }
}

int ReplyReader::reasoning_tokens() const {
  const std::size_t start = reply_.bytes.find(given_.reasoning.substr(0, kLongestMarkerBytes));
  if (given_.reasoning.empty() || start == std::string::npos) return 0;
  int count = 0;
  for (std::size_t at = opening_bytes_; at < std::min(start + given_.reasoning.size(), reply_.starts.size());
       ++at)
    count += reply_.starts[at] >= 0 ? 1 : 0;
  return count;
}

ReplyReader::Place ReplyReader::place_of(std::span<const Token> coming, Token next) const {
  const chat::ChatParser& parser = *format_.forms[0].parser;
  chat::ReplyText longer = reply_;
  for (const Token token : coming) longer.append(piece_of(token), token);
  const chat::ChatParser::Parsed before = parser.parse(longer, false, false);
  longer.append(piece_of(next), next);
  if (!given_.calls.empty() || !before.message.calls.empty() ||
      !parser.parse(longer, false, false).message.calls.empty())
    return Place::kInCall;
  return before.fits ? Place::kOutsideCalls : Place::kPastCalls;
}

}  // namespace millrace::text
