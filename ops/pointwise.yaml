# Ops that torch tags as pointwise need no row. They are listed when they have facts, or a
# `_foreach_` form, which derives from a row written with `each`.

- ops: add sub rsub
  rule: each * -> *
  linear: self other
  examples:
    - f32[4, 2, 5], f32[4, 2, 5]
    - f32[4, 1, 5], f32[2, 5], alpha=3
    - f32[4, 2], 2

- ops: neg clone _to_copy _conj_physical
  rule: each * -> *
  linear: self

- ops: mul div
  rule: each * -> *
  linear: self
  scale: other
  when: {rounding_mode: null}
  examples:
    - f32[4, 2, 5], f32[2, 1]
    - f32[4, 2], 3

- ops: div
  rule: each * -> *
  example: f32[4, 2, 5], f32[2, 1], rounding_mode="floor"

- ops: copy
  rule: each * -> *
  linear: self src
  unread: self

- ops: zero
  rule: each * -> *
  linear: self
  unread: self

- ops: fill
  rule: each * -> *
  unread: self
  examples:
    - f32[4, 2], 3
    - f32[4, 2], f32[()]

- ops: >-
    abs acos addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 maximum minimum pow reciprocal round rsqrt sigmoid sign
    sin sinh sqrt tan tanh trunc
  rule: each * -> *

# Pointwise, though torch doesn't tag them so.
- ops: >-
    __irshift__ _add_relu _prelu_kernel complex elu_backward floor_divide hardshrink_backward
    hardsigmoid_backward hardswish hardswish_backward hardtanh_backward leaky_relu_backward
    mish_backward polar softplus_backward softshrink_backward _standard_gamma_grad _dirichlet_grad
  rule: each * -> *

- ops: _prelu_kernel_backward
  rule: each * -> each *

- ops: masked_fill
  rule: each * -> *
  examples:
    - f32[4, 2, 5], bool[2, 5], 3
    - f32[4, 2], bool[4, 1], f32[()]

- ops: log_sigmoid_forward log_sigmoid_backward rrelu_with_noise_backward
  rule: each * -> each *

- ops: rrelu_with_noise
  rule: each * -> *
  when: {training: false}

- ops: glu
  rule: "{dim:_} -> {dim:_}"
  example: f32[4, 6, 2], 1

- ops: glu_backward
  rule: "{dim:_}, {dim:_} -> {dim:_}"
  probe: kernel
  example: f32[4, 3, 2], f32[4, 6, 2], 1
