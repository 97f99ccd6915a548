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

- ops: flip
  rule: "{dims:_} -> {dims:_}"
  linear: self
  example: f32[4, 3, 2], [1]

- ops: roll
  rule: "{dims:_} -> {dims:_}"
  linear: self
  probe: kernel
  example: f32[4, 3, 2], [2], [1]

- ops: rot90
  decompose: kernel
  example: f32[4, 3, 2], 1, [0, 1]

- ops: _reshape_copy
  decompose: kernel
  example: f32[4, 3, 2], [4, 6]

- ops: _chunk_cat
  decompose: torch
  example: "[f32[4, 4], f32[4, 6]], 1, 2"

- ops: tril triu
  rule: "* _ _ -> * _ _"
  linear: self
  example: f32[4, 2, 3, 3], 1

- ops: diag_embed
  rule: "* _ -> {dim1:_ dim2:_}"
  linear: self
  example: f32[4, 2, 3], 1, 0, 2

# The derivatives of views, and the ops that write through one.

- ops: slice_backward
  rule: "{dim:_} -> {dim:_}"
  linear: grad_output
  size: {input_sizes: out}
  example: f32[4, 2, 2], [4, 5, 2], 1, 1, 4, 2

- ops: select_backward
  rule: "* -> {dim:_}"
  linear: grad_output
  size: {input_sizes: out}
  example: f32[4, 2], [4, 5, 2], 1, -2

- ops: diagonal_backward
  rule: "* _ -> {dim1:_ dim2:_}"
  linear: grad_output
  size: {input_sizes: out}
  example: f32[4, 2, 2], [3, 4, 3, 2], 1, 0, 2

- ops: unfold_backward
  rule: "{dim:_} _ -> {dim:_}"
  linear: grad_in
  size: {input_sizes: out}
  example: f32[4, 3, 2, 3], [4, 7, 2], 1, 3, 2

- ops: slice_scatter
  rule: "{dim:_}, {dim:_} -> {dim:_}"
  linear: self src
  example: f32[4, 5, 2], f32[4, 2, 2], 1, 1, 3

- ops: select_scatter
  rule: "{dim:_}, * -> {dim:_}"
  linear: self src
  example: f32[4, 5, 2], f32[4, 2], 1, 3

- ops: diagonal_scatter
  rule: "{dim1:_ dim2:_}, * _ -> {dim1:_ dim2:_}"
  linear: self src
  example: f32[3, 4, 3, 2], f32[4, 2, 2], 1, 0, 2
