#pragma once

namespace millrace {

// What a stage computes in one run. Counts are real numbers, since the scheduler also asks about averages.
struct Load {
  double decodes = 0;         // Sequences that are past their prompt.
  double prompt_tokens = 0;   // The tokens in prefill chunks, plus draft tokens.
  double samples = 0;         // Rows that go through the output head, if the stage holds it.
  double decode_context = 0;  // Cached tokens attended to, summed over the decodes.
  double prompt_context = 0;  // Cached tokens attended to, summed over the prompt tokens.

  [[nodiscard]] double tokens() const { return decodes + prompt_tokens; }

  Load& operator+=(const Load& other) {
    decodes += other.decodes;
    prompt_tokens += other.prompt_tokens;
    samples += other.samples;
    decode_context += other.decode_context;
    prompt_context += other.prompt_context;
    return *this;
  }
};

}  // namespace millrace
