# Rows serve calls whose normalised dims are whole. rules/coded/ has the rules for split ones.

- ops: _softmax _log_softmax _safe_softmax
  rule: "{dim:_} -> {dim:_}"
  examples:
    - f32[4, 3, 2], 1, False
    - f32[4, 3, 2], -1

- ops: _softmax_backward_data _log_softmax_backward_data
  rule: "{dim:_}, {dim:_} -> {dim:_}"
  probe: kernel
  example: f32[4, 3, 2], f32[4, 3, 2], 1, torch.float32

- ops: native_layer_norm
  rule: "* _[normalized_shape], ..., ... -> each * _[normalized_shape]"
  examples:
    - f32[4, 2, 5], [5], f32[5], f32[5], 1e-5
    - f32[4, 2, 5], [2, 5], None, None, 1e-5

- ops: native_layer_norm_backward
  rule: >-
    * _[normalized_shape], * _[normalized_shape], * _[normalized_shape], * _[normalized_shape],
    ..., ... -> * _[normalized_shape], ..., ...
  sum: "*"
  probe: kernel
  examples:
    - f32[4, 2, 5], f32[4, 2, 5], [5], f32[4, 2, 1], f32[4, 2, 1], f32[5], f32[5], [True] * 3
    - f32[4, 5], f32[4, 5], [5], f32[4, 1], f32[4, 1], None, None, [True, False, False]

- ops: _fused_rms_norm
  rule: "* _[normalized_shape], ... -> each * _[normalized_shape]"
  example: f32[4, 2, 5], [5], f32[5], 1e-5

- ops: _fused_rms_norm_backward
  rule: >-
    * _[normalized_shape], * _[normalized_shape], * _[normalized_shape], ...
    -> * _[normalized_shape], ...
  sum: "*"
  example: f32[4, 2, 5], f32[4, 2, 5], [5], f32[4, 2, 1], f32[5], [True, True]

- ops: native_group_norm
  rule: n (group _) ..., (group _), (group _) -> n (group _) ..., n group, n group
  count: {N: n, C: group, group: group}
  example: f32[2, 8, 3], f32[8], f32[8], 2, 8, 3, 4, 1e-5

- ops: native_group_norm_backward
  rule: >-
    n (group _) ..., n (group _) ..., n group, n group, (group _)
    -> n (group _) ..., (group _), (group _)
  sum: n
  count: {N: n, C: group, group: group}
  example: f32[2, 8, 3], f32[2, 8, 3], f32[2, 4], f32[2, 4], f32[8], 2, 8, 3, 4, [True] * 3

- ops: native_batch_norm
  rule: _ c ..., c, c, c, c -> _ c ..., c, c
  when: {training: true}
  example: f32[3, 4, 2], f32[4], f32[4], f32[4], f32[4].abs(), True, 0.1, 1e-5

- ops: native_batch_norm
  rule: n c *, c, c, c, c -> n c *, c, c
  when: {training: false}
  same: n *
  example: f32[2, 4, 5], f32[4], f32[4], f32[4], f32[4].abs(), False, 0.1, 1e-5

- ops: native_batch_norm_backward
  rule: _ c ..., _ c ..., c, c, c, c, c -> _ c ..., c, c
  when: {train: true}
  example: f32[3, 4, 2], f32[3, 4, 2], f32[4], None, None, f32[4], f32[4], True, 1e-5, [True] * 3

- ops: native_batch_norm_backward
  rule: n c *, n c *, c, c, c, c, c -> n c *, c, c
  when: {train: false}
  sum: n *
  example: >-
    f32[2, 4, 5], f32[2, 4, 5], f32[4], f32[4], f32[4].abs(), f32[0], f32[0], False, 1e-5,
    [True] * 3

- ops: cudnn_batch_norm _native_batch_norm_legit
  decompose: torch
  example: f32[4, 2, 5], f32[2], f32[2], f32[2], f32[2].abs(), True, 0.1, 1e-5

- ops: cudnn_batch_norm_backward
  decompose: torch
  example: f32[4, 2, 5], f32[4, 2, 5], f32[2], None, None, f32[2], f32[2], 1e-5, u8[0]

- ops: _batch_norm_with_update _batch_norm_no_update _native_batch_norm_legit_no_training
  decompose: torch
  example: f32[4, 2, 5], f32[2], f32[2], f32[2], f32[2].abs(), 0.1, 1e-5

- ops: _weight_norm_interface
  rule: c ..., c ... -> c ..., c ...
  when: {dim: 0}
  example: f32[4, 3], f32[4, 1]

- ops: _weight_norm_interface_backward
  rule: c ..., c ..., c ..., c ... -> c ..., c ...
  when: {dim: 0}
  example: f32[4, 3], f32[4, 3], f32[4, 1], f32[4, 1].abs() + 1, 0

# torch calls these kernels only for the first dim and the last.
- ops: _weight_norm_interface
  rule: ... c, ... c -> ... c, ... c
  example: f32[3, 4], f32[1, 4], 1

- ops: _weight_norm_interface_backward
  rule: ... c, ... c, ... c, ... c -> ... c, ... c
  example: f32[3, 4], f32[3, 4], f32[1, 4], f32[1, 4].abs() + 1, 1

- ops: renorm
  decompose: torch
  example: f32[4, 3, 2], 2, 0, 1.5

- ops: batch_norm_backward
  decompose: torch
  example: f32[4, 2, 5], f32[4, 2, 5], f32[2], None, None, f32[2], f32[2], True, 1e-5, [True] * 3, u8[0]
