# A row with `{dim:_}` serves calls whose reduced dims are whole. Where they are split, a rule in
# rules/coded/ combines the shards' results instead of gathering.

- ops: sum
  rule: "{dim:r} -> {dim:-}"
  sum: r
  linear: self
  examples: &dims
    - f32[4, 2, 5], [0, 1]
    - f32[4, 2, 1], [-2], True
    - f32[4, 2]

- ops: nansum
  rule: "{dim:r} -> {dim:-}"
  sum: r
  examples: *dims

- ops: count_nonzero
  rule: "{dim:r} -> {dim:-}"
  sum: r
  example: bool[4, 2, 5], [0, 1]

- ops: amax max.default any
  rule: "{dim:r} -> {dim:-}"
  max: r
  examples: *dims

- ops: amin min.default all
  rule: "{dim:r} -> {dim:-}"
  min: r
  examples: *dims

- ops: prod
  rule: "{dim:r} -> {dim:-}"
  product: r
  examples:
    - f32[4, 2, 5], 1
    - f32[4, 2]

- ops: mean
  rule: "{dim:_} -> {dim:-}"
  linear: self
  examples: *dims

- ops: linalg__powsum
  rule: "{dim:r} -> {dim:-}"
  sum: r
  example: f32[4, 2, 5], 3, [0, 1]

- ops: _is_any_true
  rule: "* -> ()"
  max: "*"
  example: f32[4, 2] > 1.5

- ops: _is_all_true
  rule: "* -> ()"
  min: "*"
  example: f32[4, 2] < 1.5

- ops: var std var_mean std_mean logsumexp
  rule: "{dim:_} -> each {dim:-}"
  examples:
    - f32[4, 3, 2], [1]
    - f32[4, 3, 2], [0, -2], keepdim=True

- ops: linalg_vector_norm norm
  rule: "{dim:_} -> {dim:-}"
  example: f32[4, 3, 2], 3, [1]

- ops: argmax argmin max.dim min.dim aminmax median.dim nanmedian.dim mode
  rule: "{dim:_} -> each {dim:-}"
  examples:
    - f32[4, 3, 2], dim=1
    - i64[4, 3, 2] % 3, dim=-2, keepdim=True

- ops: kthvalue
  rule: "{dim:_} -> each {dim:-}"
  example: f32[4, 3, 2], 2, 1

- ops: dist
  decompose: kernel
  example: f32[4, 2], f32[4, 2], 3

# Every rank must see the failure, so these read the whole of a small tensor.
- ops: _assert_async
  rule: ... -> ()
  example: torch.ones(1)

- ops: _linalg_check_errors
  rule: ... -> ()
  example: i32[4] * 0, "inv", is_matrix=False
