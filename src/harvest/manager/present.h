#pragma once

#include "harvest/manager/summary.h"

// The task list and the report, as JSON and as text.
namespace millrace::harvest {

// Returns {"version", "host", "manager", "tasks": [...]}, on one line.
std::string task_list_json(const std::vector<Task>& tasks, bool manager_running);

// Joins the lists that a launcher such as srun gathered from several hosts. Lines may have a prefix, and
// lines without a list are skipped. Throws Error if there is none.
std::string merge_task_lists(std::string_view output);

// Formats the result of task_list_json() or merge_task_lists() as a table.
std::string task_list_text(std::string_view json);

std::string report_json(const Summary& summary);
std::string report_text(const Summary& summary);

// Rows of cells, the first being the header, for the text and the page alike.
struct Table {
  std::string title;
  std::vector<std::vector<std::string>> rows;
};
std::vector<Table> report_tables(const Summary& summary);
std::string format_percent(double share, int decimals = 1);

}  // namespace millrace::harvest
