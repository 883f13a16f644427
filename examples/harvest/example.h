#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

// What the C++ examples share: arguments, edge lists, and plain saving of their state.
namespace example {

namespace fs = std::filesystem;

// Runs `body` with the arguments, turning an exception into a message and exit status 2.
template <typename Body>
int guarded_main(int argc, char** argv, std::size_t argument_count, const char* usage, const Body& body) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.size() != argument_count) throw std::runtime_error(std::string("usage: ") + usage);
    body(arguments);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
}

inline std::uint32_t whole_number(std::string_view text, const std::string& place) {
  constexpr std::uint32_t kMost = 200'000'000;
  std::uint32_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value > kMost) {
    throw std::runtime_error(place + ": '" + std::string(text) + "' is not a whole number up to 200000000");
  }
  return value;
}

struct Edge {
  std::uint32_t from = 0;
  std::uint32_t to = 0;
};

struct Graph {
  std::uint32_t nodes = 0;
  std::vector<Edge> edges;
};

// Eight edges a node, with a few nodes drawing most of them.
inline Graph random_graph(std::uint32_t nodes) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): the same graph every time.
  Graph graph{.nodes = nodes};
  for (std::uint64_t edge = 0; edge < std::uint64_t{8} * nodes; ++edge) {
    const std::uint64_t popular = 1 + random() % nodes;
    graph.edges.push_back({std::uint32_t(random() % nodes), std::uint32_t(random() % popular)});
  }
  return graph;
}

// The cells of one line. A spreadsheet's error, such as #REF!, is a cell and not the start of a comment.
inline std::vector<std::string_view> cells_of(std::string_view line) {
  constexpr const char* kGaps = " \t,;\"";
  std::vector<std::string_view> cells;
  for (std::size_t at = line.find_first_not_of(kGaps); at != line.npos;
       at = line.find_first_not_of(kGaps, at)) {
    const std::string_view cell = line.substr(at, line.find_first_of(kGaps, at) - at);
    if (cell.starts_with('#') && !cell.ends_with('!') && cell != "#N/A" && cell != "#NAME?") break;
    cells.push_back(cell);
    at += cell.size();
  }
  return cells;
}

// Two node numbers a line, with '#' comments, as SNAP publishes its graphs.
inline Graph read_graph(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  Graph graph;
  int number = 0;
  for (std::string text; std::getline(file, text);) {
    if (number == 0 && text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
    std::size_t at = 0;
    do {  // A carriage return ends a line too.
      const std::size_t end = std::min(text.find('\r', at), text.size());
      const std::vector<std::string_view> cells = cells_of(std::string_view(text).substr(at, end - at));
      const std::string place = path + ":" + std::to_string(++number);
      at = end + 1;
      if (cells.empty()) continue;
      if (cells.size() != 2) throw std::runtime_error(place + ": an edge is two node numbers");
      const Edge edge{whole_number(cells[0], place), whole_number(cells[1], place)};
      graph.nodes = std::max({graph.nodes, edge.from + 1, edge.to + 1});
      graph.edges.push_back(edge);
    } while (at < text.size());
  }
  return graph;
}

// `source` is "random:NODES", or a file.
inline Graph load_graph(const std::string& source) {
  Graph graph = source.starts_with("random:") ? random_graph(whole_number(source.substr(7), source))
                                              : read_graph(source);
  if (graph.edges.empty()) throw std::runtime_error(source + ": the graph has no edges");
  return graph;
}

// Copies numbers, and vectors of them whose size is known, to or from a file.
class State {
 public:
  State(const fs::path& folder, std::ios::openmode direction)
      : file_(folder / "state", direction | std::ios::binary), writing_(direction == std::ios::out) {}

  template <typename... Parts>
  void copy(Parts&... parts) {
    (copy_one(parts), ...);
    if (!file_.flush()) throw std::runtime_error("cannot save or restore the task's state");
  }

 private:
  template <typename Number>
  void copy_one(std::vector<Number>& numbers) {
    copy_bytes(numbers.data(), numbers.size() * sizeof(Number));
  }
  template <typename Number>
  void copy_one(Number& number) {
    copy_bytes(&number, sizeof number);
  }
  void copy_bytes(void* data, std::size_t size) {
    if (writing_) {
      file_.write(static_cast<const char*>(data), static_cast<std::streamsize>(size));
    } else {
      file_.read(static_cast<char*>(data), static_cast<std::streamsize>(size));
    }
  }

  std::fstream file_;
  bool writing_;
};

}  // namespace example
