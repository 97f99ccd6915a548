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
