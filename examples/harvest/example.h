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

// `source` is "random:NODES", or a file with two node numbers a line and '#' comments, as SNAP publishes
// them.
inline Graph load_graph(const std::string& source) {
  Graph graph;
  if (source.starts_with("random:")) {
    graph = random_graph(whole_number(source.substr(7), source));
  } else {
    std::ifstream file(source);
    if (!file) throw std::runtime_error("cannot read " + source);
    int number = 0;
    for (std::string line; std::getline(file, line);) {
      if (++number == 1 && line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);
      std::vector<std::string_view> words;
      constexpr const char* kGaps = " \t\r,;";
      const std::string_view text = std::string_view(line).substr(0, line.find('#'));
      for (std::size_t at = text.find_first_not_of(kGaps); at != text.npos;
           at = text.find_first_not_of(kGaps, at)) {
        words.push_back(text.substr(at, text.find_first_of(kGaps, at) - at));
        at += words.back().size();
      }
      if (words.empty()) continue;
      const std::string place = source + ":" + std::to_string(number);
      if (words.size() != 2) throw std::runtime_error(place + ": an edge is two node numbers");
      const Edge edge{whole_number(words[0], place), whole_number(words[1], place)};
      graph.nodes = std::max({graph.nodes, edge.from + 1, edge.to + 1});
      graph.edges.push_back(edge);
    }
  }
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
