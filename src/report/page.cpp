#include "report/page.h"

#include <format>

namespace millrace::embedded {
extern const std::string_view kPicturesScript;
extern const std::string_view kPicturesStyle;
}  // namespace millrace::embedded

namespace millrace::report {

std::string_view script() { return embedded::kPicturesScript; }
std::string_view style() { return embedded::kPicturesStyle; }

std::string page(const Json& document) {
  // In JSON a '<' can only be inside a string, so escaping it keeps "</script>" in a name from ending the
  // element.
  std::string data;
  for (const char c : dump_json(document))
    data += c == '<' ? std::string_view("\\u003c") : std::string_view(&c, 1);
  return std::format(R"(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>Millrace</title>
<style>{}</style>
</head>
<body>
<main></main>
<noscript>This page draws its pictures with JavaScript.</noscript>
<script type="application/json" id="document">{}</script>
<script>{}
millrace.page(document.querySelector("main"), JSON.parse(document.getElementById("document").textContent));
</script>
</body>
</html>
)",
                     style(), data, script());
}

}  // namespace millrace::report
