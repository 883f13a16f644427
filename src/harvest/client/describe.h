#pragma once

#include "harvest/client/board.h"
#include "millrace/stage.h"

namespace millrace::harvest {

// Throws std::invalid_argument for bad options. The device's identity stays empty for a GPU that the driver
// does not show.
StageInfo describe_stage(const StageOptions& options);

}  // namespace millrace::harvest
