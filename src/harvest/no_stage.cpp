// Harvesting needs Linux. Elsewhere a stage is never attached, so its callers need no #ifdef.
#include "base/log.h"
#include "millrace/stage.h"

namespace millrace::harvest {

class Stage::Impl {};

Stage::Stage(const StageOptions& /*options*/) {
  log::warning("harvesting needs Linux; this stage is not harvested");
}
Stage::~Stage() = default;
void Stage::begin_bubble(std::string_view /*label*/) noexcept {}
void Stage::begin_timed_bubble(double /*seconds*/, std::string_view /*label*/) noexcept {}
void Stage::begin_open_bubble(std::string_view /*label*/) noexcept {}
void Stage::end_bubble() noexcept {}
void Stage::end_step() noexcept {}
void Stage::use_stream(void* /*stream*/) noexcept {}
bool Stage::suspend(double /*timeout_s*/) noexcept { return true; }
void Stage::resume() noexcept {}
StageActivity Stage::activity() const { return {}; }

}  // namespace millrace::harvest
