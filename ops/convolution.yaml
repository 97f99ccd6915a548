# Convolutions split over batch, channels and groups. rules/coded/convolution.py has the split
# spatial dims, and keeps a few input channels from leaving a rank with none.

- ops: convolution
  rule: n i ..., o i ..., o -> n o ...
  when: &ordinary {groups: 1, transposed: false}
  sum: i
  once: bias
  example: f32[2, 4, 6, 5], f32[2, 4, 3, 2], f32[2], [2, 1], [1, 0], [1, 2], False, [0, 0], 1

- ops: convolution
  rule: n i ..., i o ..., o -> n o ...
  when: &transposed {groups: 1, transposed: true}
  sum: i
  once: bias
  example: f32[4, 5, 6], f32[5, 2, 3], f32[2], [2], [1], [1], True, [1], 1

- ops: convolution
  rule: n (groups _) ..., (groups _) ..., (groups _) -> n (groups _) ...
  count: {groups: groups}
  examples:
    - f32[2, 8, 6], f32[4, 2, 3], f32[4], [1], [1], [1], False, [0], 4
    - f32[2, 4, 6], f32[4, 3, 3], f32[6], [2], [0], [1], True, [0], 2

- ops: convolution_backward
  rule: n o ..., n i ..., o i ... -> n i ..., o i ..., o
  when: *ordinary
  sum: n o
  same: i
  example: f32[2, 2, 4], f32[2, 4, 6], f32[2, 4, 3], [2], [1], [0], [1], False, [0], 1, [True] * 3

- ops: convolution_backward
  rule: n o ..., n i ..., i o ... -> n i ..., i o ..., o
  when: *transposed
  sum: n o
  same: i
  example: f32[4, 2, 6], f32[4, 5, 4], f32[5, 2, 3], [2], [1], [0], [1], True, [0], 1, [True] * 3

- ops: convolution_backward
  rule: >-
    n (groups _) ..., n (groups _) ..., (groups _) ...
    -> n (groups _) ..., (groups _) ..., (groups _)
  sum: n
  count: {groups: groups}
  example: f32[2, 4, 4], f32[2, 6, 6], f32[4, 3, 3], [4], [1], [0], [1], False, [0], 2, [True] * 3

- ops: im2col
  rule: "* c _ _ -> * (c _) _"
  example: f32[2, 4, 5, 4], [2, 3], [1, 1], [1, 0], [1, 1]

- ops: col2im
  rule: "* (c _) _ -> * c _ _"
  example: f32[2, 16, 6], [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]

- ops: pixel_shuffle
  rule: "* (c _) h w -> * c (h _) (w _)"
  example: f32[2, 8, 4, 5], 2

- ops: pixel_unshuffle
  rule: "* c (h _) (w _) -> * (c _) h w"
  example: f32[2, 2, 8, 10], 2

- ops: channel_shuffle
  rule: "{1:_} -> {1:_}"
  probe: kernel
  example: f32[2, 6, 4, 5], 2
