#pragma once

#include "coordinator/roster.h"
#include "coordinator/service.h"

namespace millrace::coordinator {

// Keeps one of the pool's models served. Every worker is a member of every model's roster.
class ModelHost : public virtual ServedModel {
 public:
  [[nodiscard]] virtual Roster& roster() = 0;
  // All of it but the worker's name and the model's.
  [[nodiscard]] virtual wire::WelcomeT welcome() const = 0;
  // Throws Error for a message that makes no sense.
  virtual void handle(Member& member, wire::Message& message) = 0;
  virtual void remove(MemberId id, const std::string& kind, const std::string& cause) = 0;
  virtual void tick() = 0;  // Every kTickS.

 protected:
  void expel(Member& member, const std::string& cause) {
    member.line->send_last(wire::message_of(wire::RefusedT{.reason = cause}));
    remove(member.id, "refused", cause);
  }
};

inline constexpr double kTickS = 0.25;

}  // namespace millrace::coordinator
