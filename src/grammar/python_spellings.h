#pragma once

namespace millrace::grammar {

// Many chat templates print a call's arguments as Python would, and their models have learnt to do the same.
struct PythonSpellings {
  bool of_null = false;        // None
  bool of_booleans = false;    // True and False
  bool of_structures = false;  // ['a', None], with those constants and single quotes inside
};

}  // namespace millrace::grammar
