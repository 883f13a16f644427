#pragma once

#include <functional>
#include <memory>

#include "plan/plan.h"
#include "wire/frame.h"

// All that the pool and its parts know of the outside. They touch no clock, socket or thread themselves, so
// equal events give equal actions, in the server and in a seeded test.
namespace millrace::coordinator {

struct Question;

// To one worker. Destroying it ends the connection.
class Line {
 public:
  virtual ~Line() = default;
  virtual void send(wire::Message message) = 0;
  virtual void send_last(wire::Message message) = 0;  // It arrives even if the line is destroyed now.
};

class Environment {
 public:
  using Task = std::function<void()>;
  enum class Work { kPlanning, kMasks, kDrafts };  // Each kind is done in order, beside the others.

  virtual ~Environment() = default;

  [[nodiscard]] virtual double now_s() const = 0;
  // Runs it after the event in hand.
  virtual void post(Task task) = 0;
  // Runs `work` aside, and then posts what it returns. It must not throw, nor use what events change.
  virtual void offload(Work kind, std::function<Task()> work) = 0;
  // As decide(). It is called from offloaded work.
  [[nodiscard]] virtual plan::Outcome answer(const Question& question) const = 0;
};

// Posts and offloads for an owner that may be gone by then. What is left of its errands is dropped with it.
class Errands {
 public:
  explicit Errands(Environment& environment) : environment_(environment) {}

  void post(Environment::Task task) { environment_.post(guarded(alive_, std::move(task))); }
  void offload(Environment::Work kind, std::function<Environment::Task()> work) {
    environment_.offload(
        kind, [alive = std::weak_ptr(alive_), work = std::move(work)] { return guarded(alive, work()); });
  }

 private:
  static Environment::Task guarded(std::weak_ptr<char> alive, Environment::Task task) {
    return [alive = std::move(alive), task = std::move(task)] {
      if (!alive.expired()) task();
    };
  }

  Environment& environment_;
  std::shared_ptr<char> alive_ = std::make_shared<char>();
};

}  // namespace millrace::coordinator
