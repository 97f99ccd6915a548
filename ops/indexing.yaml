# The lookups themselves are in rules/coded/indexing.py, since they translate their indices.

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
