# Rows serve calls whose normalised dims are whole. rules/coded/ has the rules for split ones.

- ops: _softmax _log_softmax _safe_softmax
  rule: "{dim:_} -> {dim:_}"
  examples:
    - f32[4, 3, 2], 1, False
    - f32[4, 3, 2], -1

- ops: _softmax_backward_data _log_softmax_backward_data
  rule: "{dim:_}, {dim:_} -> {dim:_}"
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
  examples:
    - f32[4, 2, 5], f32[4, 2, 5], [5], f32[4, 2, 1], f32[4, 2, 1], f32[5], f32[5], [True] * 3
    - f32[4, 5], f32[4, 5], [5], f32[4, 1], f32[4, 1], None, None, [True, False, False]
