#pragma once

namespace millrace::grammar {

// Many chat templates print a call's arguments as Python would, and their models have learnt to do the same.
struct PythonSpellings {
  bool of_null = false;      // Null may be written as None.
  bool of_booleans = false;  // Booleans may be written as True and False.
  // Arrays and objects may have Python's constants and single quotes inside, as in ['a', None].
  bool of_structures = false;
};

}  // namespace millrace::grammar
