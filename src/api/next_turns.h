#pragma once

#include <list>

#include "api/models.h"
#include "api/request.h"
#include "api/transport.h"

namespace millrace::api {

// A reply that is sent back is often spelt in other tokens than the model chose: a template lays calls out in
// its own way or drops reasoning, and a tokenizer has one spelling of each text. This class has that spelling
// computed as batch work while the client is busy with the reply, so that the next turn finds it in the
// cache. The prompts themselves never depend on what is cached. Use it on the io_context's thread.
class NextTurns {
 public:
  explicit NextTurns(Transport& transport) : transport_(transport) {}

  // Call this when the one reply to a request with a conversation is whole.
  void prepare(const std::shared_ptr<Model>& model, std::shared_ptr<const Request> request, std::string user,
               text::Message reply, std::vector<Token> reply_tokens);
  // Call this before a prompt is submitted. It takes over from any work that was preparing for it.
  void yield_to(const Model& model, std::span<const Token> prompt);
  void tick();

 private:
  struct Work {
    std::shared_ptr<Model> model;
    std::vector<Token> tokens;
    double deadline_s = 0;
    coordinator::GenerationId id = 0;
  };

  void submit(Work work, const std::optional<std::string>& cache_group, const std::string& user);
  void cancel_if(const std::function<bool(const Work&)>& is_unwanted);

  Transport& transport_;
  std::list<Work> running_;
  int writing_ = 0;  // How many prompts are being written on other threads.
};

}  // namespace millrace::api
