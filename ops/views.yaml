# Views that keep their dims apart. Reshaping and slicing are in rules/coded/views.py.

- ops: alias detach lift_fresh
  rule: "* -> *"
  linear: self

- ops: _conj
  rule: "* -> *"
  linear: self
  example: c64[4, 2]

- ops: _neg_view
  rule: "* -> *"

- ops: view.dtype
  rule: "* -> *"
  examples:
    - f32[4, 2], torch.int32
    - f32[4, 2], torch.int16
    - i64[4, 1], torch.int32

- ops: view_as_real
  rule: "* -> * _"
  linear: self
  example: c64[4, 2]

- ops: view_as_complex
  rule: "* _ -> *"
  linear: self
  example: f32[4, 5, 2]

- ops: unsqueeze
  rule: "* -> {dim:_}"
  linear: self
  examples:
    - f32[4, 2], 1
    - f32[4, 1], -1

- ops: select.int unbind.int
  rule: "{dim:_} -> *"
  linear: self
  examples:
    - f32[4, 3, 2], 1, -1
    - f32[4, 3, 2], -2

- ops: expand
  rule: "* -> *"
  linear: self
  size: {size: out}
  example: f32[4, 1, 2], [3, -1, 5, 2]

- ops: diagonal
  rule: "{dim1:_ dim2:_} -> * _"
  linear: self
  example: f32[3, 4, 3, 2], 1, 0, 2

- ops: unfold
  rule: "{dimension:_} -> {dimension:_} _"
  linear: self
  example: f32[4, 7, 2], -2, 3, 2
