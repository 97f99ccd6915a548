- ops: new_empty new_zeros new_ones new_full
  rule: "? -> ..."
  examples:
    - f32[4, 2], [3, 2]
    - f32[4, 2], [3, 2], 7

- ops: empty_like zeros_like ones_like full_like
  rule: each * -> *
  unread: self
