#pragma once

#include "harvest/manager/summary.h"

namespace millrace::harvest {

// The report as one HTML file that loads nothing, with a timeline of each job's last bubbles.
std::string report_page(const Summary& summary);

}  // namespace millrace::harvest
