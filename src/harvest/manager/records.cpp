#include "harvest/manager/records.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace millrace::harvest {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Moments, count, mean, squares)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LabelRecord, name, count, total_s, expected_s, free_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SpanRecord, start_s, end_s, name)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile, step_s, memory_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Outcome, version, result, reason, may_have_finished,
                                                was_killed, steps, worked_s, step_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(TaskSpec, retries, name, imperative, priority, stage,
                                                memory_bytes, host_memory_bytes, step_limit_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(TaskStatus, retried, keeper, gpu, earlier_worked_s, lost_s,
                                                state, reason, result, place, run, evicted, runs,
                                                lost_keepers, kills, killed_at_step, steps, worked_s, step_s,
                                                memory_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageRecord, id, job, device, index, attached, start_s, seconds, bubble_s,
                                   harvested_s, budget, delay_s, held_s, overruns, delay_share, steps_alone,
                                   steps_harvested, labels, bubbles, work)

std::string pack(const std::vector<std::string>& words) {
  std::string bytes;
  for (const std::string& word : words) bytes += word + '\0';
  return bytes;
}

std::vector<std::string> unpack(std::string_view bytes) {
  std::vector<std::string> words;
  for (std::size_t end; (end = bytes.find('\0')) != std::string_view::npos; bytes.remove_prefix(end + 1)) {
    words.emplace_back(bytes.substr(0, end));
  }
  return words;
}

template <typename Record>
std::string encode(const Record& record) {
  return dump_json(Json(record));
}

template <typename Record>
Record decode(std::string_view text, std::string_view source) {
  try {
    return parse_json(text, source).get<Record>();
  } catch (const Json::exception& error) {
    throw InputError("{}: {}", source, error.what());
  }
}

template std::string encode(const TaskSpec&);
template std::string encode(const TaskStatus&);
template std::string encode(const Outcome&);
template std::string encode(const Profile&);
template std::string encode(const StageRecord&);
template TaskSpec decode(std::string_view, std::string_view);
template TaskStatus decode(std::string_view, std::string_view);
template Outcome decode(std::string_view, std::string_view);
template Profile decode(std::string_view, std::string_view);
template StageRecord decode(std::string_view, std::string_view);

}  // namespace millrace::harvest
