#pragma once

#include "coordinator/listing.h"
#include "coordinator/model_host.h"
#include "coordinator/queue_limit.h"

namespace millrace::coordinator {

// Serves an embedding or reranking model from whole copies of it. The pool says which workers hold one.
class EmbeddingHost final : public ModelHost, public EmbeddingService {
 public:
  struct Terms {
    int layers = 0;
    int context = 0;
    int width = 0;
    std::uint64_t memory_bytes = 0;
    int max_requests = 1024;  // Running and waiting together.
  };

  EmbeddingHost(Environment& environment, std::shared_ptr<const Listing> listing, Terms terms);

  std::optional<GenerationId> submit(Embedding embedding) override;
  void cancel(GenerationId id) override;
  [[nodiscard]] int context_tokens() const override { return terms_.context; }
  [[nodiscard]] Health health() const override;
  [[nodiscard]] Json describe() const override;

  [[nodiscard]] Roster& roster() override { return roster_; }
  [[nodiscard]] wire::WelcomeT welcome() const override;
  void handle(Member& member, wire::Message& message) override;
  void remove(MemberId id, const std::string& kind, const std::string& cause) override;
  void tick() override;

  [[nodiscard]] std::uint64_t memory_bytes() const { return terms_.memory_bytes; }
  // Whether it has no copy that is staying, or its queue has not emptied for some time.
  [[nodiscard]] bool wants_a_copy() const;
  void place_copy(Member& member);

 private:
  struct Request {
    Embedding embedding;
    std::vector<float> values;
    std::deque<std::size_t> unsent;  // Passages.
    std::size_t unanswered = 0;
    int losses = 0;
    std::int64_t tokens = 0;
  };
  struct Job {
    MemberId holder;
    GenerationId request;
    std::vector<std::size_t> passages;
  };

  void dispatch();
  [[nodiscard]] std::optional<GenerationId> next_request() const;
  void take(const Member& member, const wire::EmbeddedT& embedded);
  std::optional<Request> take_out(GenerationId id);
  void end(GenerationId id, const std::string& failure);
  [[nodiscard]] bool has_copy() const;
  [[nodiscard]] int jobs_of(MemberId id) const;

  const Environment& environment_;
  std::shared_ptr<const Listing> listing_;
  Terms terms_;
  QueueLimit queue_{terms_.max_requests};
  Roster roster_{environment_};
  std::map<GenerationId, Request> requests_;
  std::map<std::uint64_t, Job> jobs_;
  std::map<std::string, std::uint64_t> last_turns_;  // By user, the number of their latest job.
  std::uint64_t last_number_ = 0;
  double caught_up_s_;  // When nothing waited, or a copy was loading,
  double backlog_s_;    // when something did,
  double had_copy_s_;   // and when a worker held the model.
};

}  // namespace millrace::coordinator
