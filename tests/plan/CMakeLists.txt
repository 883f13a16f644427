find_package(highs REQUIRED)
millrace_test(plan_test plan highs::highs)
