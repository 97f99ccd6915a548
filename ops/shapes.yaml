# Ops that copy elements to other places.

- ops: cat
  rule: "{dim:_} -> {dim:_}"
  linear: tensors
  examples:
    - "[f32[4, 2, 2], f32[4, 3, 2]], 1"
    - "[f32[4, 2], f32[0], f32[4, 1]], -1"

- ops: stack
  rule: "* -> {dim:_}"
  linear: tensors
  example: "[f32[4, 2], f32[4, 2]], 1"
