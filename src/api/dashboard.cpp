#include "api/dashboard.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <format>

#include "report/page.h"

namespace millrace::embedded {
extern const std::string_view kDashboardBody;
extern const std::string_view kDashboardStyle;
extern const std::string_view kDashboardCluster;
extern const std::string_view kDashboardChat;
}  // namespace millrace::embedded

namespace millrace::api {
namespace {

std::string base64_sha256(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  std::array<unsigned char, 64> base64{};
  return {base64.begin(), base64.begin() + EVP_EncodeBlock(base64.data(), digest.data(), digest.size())};
}

Dashboard assemble() {
  const std::string style = std::format("{}{}", report::style(), embedded::kDashboardStyle);
  const std::string script =
      std::format("{}{}{}", report::script(), embedded::kDashboardCluster, embedded::kDashboardChat);
  return {
      std::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Millrace</title>
<link rel="icon" href="data:,">
<style>{}</style>
{}<script>{}</script>
)",
                  style, embedded::kDashboardBody, script),
      std::format(
          "Content-Security-Policy: default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
          "form-action 'none'; frame-ancestors 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'\r\n",
          base64_sha256(style), base64_sha256(script))};
}

}  // namespace

const Dashboard& dashboard() {
  static const Dashboard page = assemble();
  return page;
}

}  // namespace millrace::api
