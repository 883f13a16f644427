#include "api/dashboard.h"

namespace millrace::api {

const Dashboard& dashboard() {
  static const Dashboard page{
      "<!doctype html><title>Millrace</title><a href=cluster>The cluster, as JSON</a>", ""};
  return page;
}

}  // namespace millrace::api
