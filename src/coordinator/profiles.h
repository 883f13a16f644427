#pragma once

#include "coordinator/survey.h"

namespace millrace::coordinator {

// Gives the planner better costs than each worker's one second of timing. Workers of one kind get the mean of
// their profiles, since what sets those apart is noise, which would tilt an even split. A worker that now
// runs much faster or slower than it did on joining is corrected by its measured speed instead.
void refine_profiles(const Roster& roster, Survey& survey);

}  // namespace millrace::coordinator
