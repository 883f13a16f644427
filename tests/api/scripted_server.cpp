// The real API in front of a Service that says what it is told to. See scripted.py.
// Usage: scripted_server OPTIONS_JSON. Prints its URL; then each line of input replaces the script, and is
// answered with what the Service has seen.
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <nlohmann/json.hpp>

#include <csignal>
#include <iostream>
#include <map>
#include <thread>

#include "api/server.h"
#include "base/random.h"
#include "text/tokenizer.h"

namespace millrace {
namespace {

using coordinator::Ending;
using coordinator::GenerationId;

class ScriptedService final : public coordinator::Service {
 public:
  ScriptedService(boost::asio::io_context& io, const text::Tokenizer& tokenizer)
      : tokenizer_(tokenizer), timer_(io) {}

  Json load(Json script) {
    Json seen = {{"generations", std::exchange(seen_, Json::array())},
                 {"redraws", std::exchange(redraws_, 0)},
                 {"running", jobs_.size()},
                 {"cancelled", cancelled_}};
    if (!script.is_null()) script_ = std::move(script);
    return seen;
  }

  std::optional<GenerationId> submit(coordinator::Generation generation) override {
    if (std::ssize(jobs_) >= script_.value("capacity", 10'000)) return std::nullopt;
    // The server may compute a conversation's next turn in advance. That work comes at no fixed time, so it
    // is declined here, and tests see only what they asked for.
    if (generation.turn.is_batch && generation.max_tokens == coordinator::Generation().max_tokens)
      return std::nullopt;
    const sample::Params& p = generation.sampling;
    Json bias = Json::object();
    for (const auto& [token, amount] : p.logit_bias) bias[std::to_string(token)] = amount;
    seen_.push_back({{"prompt", generation.prompt},
                     {"max_tokens", generation.max_tokens},
                     {"temperature", p.temperature},
                     {"top_p", p.top_p},
                     {"top_k", p.top_k},
                     {"min_p", p.min_p},
                     {"presence_penalty", p.presence_penalty},
                     {"frequency_penalty", p.frequency_penalty},
                     {"repetition_penalty", p.repetition_penalty},
                     {"seed", p.seed},
                     {"user", generation.turn.user},
                     {"priority", generation.turn.priority},
                     {"is_batch", generation.turn.is_batch},
                     {"logit_bias", bias},
                     {"constrained", generation.constraint && !generation.screen},
                     {"cache_group", generation.cache_group ? Json(*generation.cache_group) : Json()}});
    Job job{.random = Random(p.seed), .words = words()};
    job.generation = std::move(generation);
    jobs_.emplace(++last_id_, std::make_shared<Job>(std::move(job)));
    wake();
    return last_id_;
  }

  coordinator::Outcome cancel(GenerationId id) override {
    cancelled_ += jobs_.erase(id);
    return {.route = {"upper", "lower"}};
  }
  [[nodiscard]] int cached_tokens(GenerationId /*id*/) const override { return script_.value("cached", 0); }
  [[nodiscard]] int context_tokens() const override { return script_.value("context", 4096); }
  [[nodiscard]] coordinator::Health health() const override {
    using enum coordinator::ModelState;
    return {script_.value("ready", true) ? kServing : kUnavailable, "layers are missing"};
  }
  [[nodiscard]] coordinator::RequestProgress progress(GenerationId id) const override {
    if (!jobs_.contains(id) || jobs_.at(id)->made == 0) return {};
    return {true, std::ssize(jobs_.at(id)->generation.prompt)};
  }
  [[nodiscard]] Json describe() const override { return script_.value("cluster", Json::object()); }
  [[nodiscard]] std::string export_cluster() const override { return "version = 1\n"; }

 private:
  struct Job {
    Random random;
    std::vector<Token> words;
    coordinator::Generation generation;
    int made = 0;
  };

  // The script's "reply" is text or token ids. With "replies", each request gets the next.
  std::vector<Token> words() {
    Json reply = script_.value("reply", Json("Hello there."));
    if (script_.contains("replies")) {
      reply = script_["replies"][0];
      if (script_["replies"].size() > 1) script_["replies"].erase(0);
    }
    std::vector<Token> tokens =
        reply.is_array() ? reply.get<std::vector<Token>>() : tokenizer_.encode(reply.get<std::string>(), {});
    tokens.push_back(tokenizer_.added().find(tokenizer_.named().at("eos_token"))->token);
    return tokens;
  }

  void wake() {
    if (jobs_.empty() || std::exchange(waiting_, true)) return;
    timer_.expires_after(std::chrono::microseconds(script_.value("step_us", 0)));
    timer_.async_wait([this](const boost::system::error_code&) {
      waiting_ = false;
      if (!script_.value("paused", false)) {
        for (const auto& [id, job] : std::map(jobs_)) {
          if (jobs_.contains(id)) step(id, *job);
        }
      }
      wake();
    });
  }

  // The script's next word, or else any token that the grammar allows; half the time a short one, which soon
  // closes whatever is open.
  Token choose(Job& job) const {
    const Token scripted = job.words[job.made % job.words.size()];
    if (!job.generation.constraint || job.generation.screen) return scripted;
    const std::vector<std::uint32_t> mask = job.generation.constraint->allowed();
    const auto allows = [&](Token token) { return ((mask[token / 32] >> (token % 32)) & 1) != 0; };
    if ((script_.contains("reply") || script_.contains("replies")) && job.made < std::ssize(job.words) &&
        allows(scripted))
      return scripted;
    const bool closing = job.random.below(2) == 0;
    std::vector<Token> all;
    std::vector<Token> closers;
    for (Token token = 0; token < tokenizer_.size(); ++token) {
      if (!allows(token)) continue;
      all.push_back(token);
      const std::string& piece = tokenizer_.piece(token);
      if (piece.empty() || tokenizer_.added().find(piece) != nullptr ||
          (piece.size() == 1 && std::string_view("\"]},").find(piece) != std::string::npos))
        closers.push_back(token);
    }
    const std::vector<Token>& pool = closing && !closers.empty() ? closers : all;
    return pool[job.random.below(pool.size())];
  }

  void step(GenerationId id, Job& job) {
    coordinator::Generation& generation = job.generation;
    const auto end = [&](Ending ending) {
      if (jobs_.erase(id) > 0) generation.on_end({ending, "the model no longer fits", {"upper", "lower"}});
    };
    if (job.made == script_.value("fail_after", -1)) return end(Ending::kUnavailable);
    sample::Choice choice{choose(job), -0.5F};
    try {
      if (generation.screen && !generation.screen(choice.token)) {
        generation.screen = nullptr;
        ++redraws_;
        return generation.constraint->take_over();
      }
      if (generation.constraint && !generation.screen) generation.constraint->accept(choice.token);
    } catch (const std::exception& error) {
      jobs_.erase(id);
      return generation.on_end({Ending::kUnfollowable, error.what()});
    }
    for (int i = 0; i < generation.sampling.logprobs; ++i)
      choice.alternatives.push_back({i == 0 ? choice.token : 300 + i, -0.5F - static_cast<float>(i)});
    generation.on_token(choice);
    if (std::ranges::count(generation.stop_tokens, choice.token) > 0) return end(Ending::kStopToken);
    if (++job.made == generation.max_tokens) end(Ending::kLength);
  }

  const text::Tokenizer& tokenizer_;
  boost::asio::steady_timer timer_;
  bool waiting_ = false;
  Json script_ = Json::object();
  Json seen_ = Json::array();
  std::map<GenerationId, std::shared_ptr<Job>> jobs_;
  GenerationId last_id_ = 0;
  std::size_t cancelled_ = 0;
  int redraws_ = 0;
};

class OneModel final : public api::Models {
 public:
  explicit OneModel(std::shared_ptr<api::Model> model) : list_{std::move(model)} {}

  [[nodiscard]] const api::ModelList& list() const override { return list_; }
  void add(const Json& /*settings*/, std::function<void(const std::string&)> done) override {
    done("this server has a script");
  }
  bool drain(const std::string& /*worker*/) override { return false; }
  void clear_conversations() override {}
  void remove(const api::Model& /*model*/) override {}
  [[nodiscard]] std::string join_command() const override { return "millrace worker --join 127.0.0.1:7070"; }

 private:
  api::ModelList list_;
};

api::Options read_options(const Json& given) {
  api::Options options{.host = given.value("host", "127.0.0.1"),
                       .port = given.value("port", 0),
                       .batches = given.value("batches", ""),
                       .cors_origins = given.value("cors_origins", std::vector<std::string>()),
                       .tls_certificate = given.value("tls_certificate", ""),
                       .tls_key = given.value("tls_key", ""),
                       .keep_alive = given.value("keep_alive", true)};
  options.api_keys = given.value("api_keys", "");
  options.api_key = given.value("api_key", "");
  options.admins = given.value("admins", std::vector<std::string>());
  api::Limits& limits = options.limits;
  limits.connections = given.value("connections", limits.connections);
  limits.buffered_body_bytes = given.value("buffered_body_bytes", limits.buffered_body_bytes);
  limits.read_timeout_s = given.value("read_timeout_s", limits.read_timeout_s);
  limits.write_timeout_s = given.value("write_timeout_s", limits.write_timeout_s);
  limits.silence_s = given.value("silence_s", limits.silence_s);
  return options;
}

void serve(const Json& given) {
  boost::asio::io_context io;
  const auto text = std::make_shared<const text::TextModel>(
      model::ModelFile(given["gguf"].get<std::string>()), given.value("chat_template", ""));
  ScriptedService service(io, text->tokenizer());
  OneModel models(std::make_shared<api::Model>("owner/model",
                                               given.value("aliases", std::vector<std::string>()),
                                               api::ModelKind::kLanguage, service, &service, text));
  api::Server server(io, models, read_options(given));
  std::cout << server.url() << '\n' << std::flush;
  const std::jthread commands([&] {
    for (std::string line; std::getline(std::cin, line);) {
      boost::asio::post(io, [&, line] {
        std::cout << dump_json(service.load(parse_json(line, "script"))) << '\n' << std::flush;
      });
    }
    boost::asio::post(io, [&] { server.stop(); });
  });
  io.run();
}

}  // namespace
}  // namespace millrace

int main(int /*argc*/, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);
  try {
    millrace::serve(millrace::parse_json(argv[1], "options"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
