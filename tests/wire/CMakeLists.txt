millrace_test(wire_test wire)
