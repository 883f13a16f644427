#include "llama/shortlists.h"

#include "base/logits.h"

namespace millrace::llama {

std::optional<Shortlists> shortlists_of(ggml_context* arena, ggml_tensor* logits, ggml_backend_dev_t gpu) {
  const std::int64_t vocabulary = logits->ne[0];
  const std::int64_t rows = logits->ne[1];
  if (rows < 2 || vocabulary < kShortlistTokens || !ggml_is_matrix(logits) || !ggml_is_contiguous(logits))
    return std::nullopt;
  Shortlists lists{.inverse_temperatures = ggml_new_tensor_2d(arena, GGML_TYPE_F32, 1, rows),
                   .tokens = ggml_top_k(arena, logits, kShortlistTokens)};
  if (!ggml_backend_dev_supports_op(gpu, lists.tokens)) return std::nullopt;
  ggml_set_input(lists.inverse_temperatures);
  const auto of_listed = [&](ggml_tensor* values) {
    return ggml_get_rows(arena, ggml_reshape_3d(arena, values, 1, vocabulary, rows), lists.tokens);
  };
  lists.logits = of_listed(logits);
  ggml_tensor* probabilities = ggml_soft_max(arena, ggml_mul(arena, logits, lists.inverse_temperatures));
  lists.shares =
      ggml_sum_rows(arena, ggml_reshape_2d(arena, of_listed(probabilities), kShortlistTokens, rows));
  return lists;
}

}  // namespace millrace::llama
