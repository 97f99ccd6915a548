# The lookups themselves are coded rules, since they translate their indices.

- ops: embedding_dense_backward
  rule: "* e, * -> _ e"
  when: {scale_grad_by_freq: false}
  sum: "*"
  linear: grad_output
  example: f32[4, 2, 5], i64[4, 2] % 6, 6, 1, False

- ops: embedding_dense_backward
  rule: ... e, ... -> _ e
  linear: grad_output
  example: f32[4, 2, 5], i64[4, 2] % 3, 6, -1, True

- ops: masked_scatter_backward
  decompose: kernel
  example: f32[4, 5], bool[4, 5], [6, 4]

- ops: _unsafe_masked_index _unsafe_masked_index_put_accumulate
  decompose: kernel
  examples:
    - f32[4, 5], bool[3, 5], [i64[3] % 6], 2
    - f32[4, 5], bool[3, 5], [i64[3] % 4], f32[3, 5]
