# Padding, pooling and resampling treat each channel of each sample by itself.

- ops: reflection_pad1d replication_pad1d
  rule: "* _ -> * _"
  example: f32[2, 4, 5], [2, 1]

- ops: reflection_pad1d_backward replication_pad1d_backward
  rule: "* _, * _ -> * _"
  unread: self
  example: f32[2, 2, 8], f32[2, 2, 5], [2, 1]

- ops: >-
    reflection_pad2d replication_pad2d avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices
    adaptive_max_pool2d
  rule: "* _ _ -> each * _ _"
  probe: kernel
  examples:
    - f32[4, 2, 5, 4], [2, 1, 0, 1]
    - f32[4, 2, 5, 4], [2, 2]

- ops: >-
    reflection_pad2d_backward replication_pad2d_backward avg_pool2d_backward
    _adaptive_avg_pool2d_backward
  rule: "* _ _, * _ _ -> * _ _"
  probe: kernel
  unread: self
  examples:
    - f32[4, 2, 5, 5], f32[4, 2, 4, 4], [1, 0, 0, 1]
    - f32[4, 2, 2, 2], f32[4, 2, 4, 4], [2, 2], [2, 2], [0, 0], False, True, None
    - f32[4, 2, 2, 2], f32[4, 2, 4, 4]

- ops: max_pool2d_with_indices_backward adaptive_max_pool2d_backward fractional_max_pool2d_backward
  rule: "* _ _, * _ _, * _ _ -> * _ _"
  unread: self
  examples:
    - f32[2, 2, 2], f32[2, 4, 4], [2, 2], [2, 2], [0, 0], [1, 1], False, i64[2, 2, 2] % 16
    - f32[4, 2, 2, 2], f32[4, 2, 4, 4], i64[4, 2, 2, 2] % 16
    - f32[4, 2, 3, 3], f32[4, 2, 5, 5], [2, 2], [3, 3], i64[4, 2, 3, 3] % 25

- ops: max_unpool2d
  rule: "* _ _, * _ _ -> * _ _"
  probe: kernel
  example: "*aten.max_pool2d_with_indices(f32[4, 2, 4, 4], [2, 2]), [4, 4]"

- ops: >-
    reflection_pad3d replication_pad3d avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices
    adaptive_max_pool3d
  rule: "* _ _ _ -> each * _ _ _"
  probe: kernel
  examples:
    - f32[4, 2, 2, 3, 4], [2, 1, 0, 1, 1, 0]
    - f32[4, 2, 2, 3, 4], [2, 2, 2]

- ops: >-
    reflection_pad3d_backward replication_pad3d_backward avg_pool3d_backward
    _adaptive_avg_pool3d_backward
  rule: "* _ _ _, * _ _ _ -> * _ _ _"
  probe: kernel
  unread: self
  examples:
    - f32[4, 2, 2, 2, 5], f32[4, 2, 2, 2, 4], [1, 0, 0, 0, 0, 0]
    - f32[4, 2, 1, 1, 2], f32[4, 2, 2, 2, 4], [2] * 3, [2] * 3, [0] * 3, False, True, None
    - f32[4, 2, 1, 1, 2], f32[4, 2, 2, 2, 4]

- ops: max_pool3d_with_indices_backward adaptive_max_pool3d_backward fractional_max_pool3d_backward
  rule: "* _ _ _, * _ _ _, * _ _ _ -> * _ _ _"
  unread: self
  examples:
    - f32[2, 1, 1, 2], f32[2, 2, 2, 4], [2] * 3, [2] * 3, [0] * 3, [1] * 3, False, i64[2, 1, 1, 2] % 9
    - f32[2, 1, 1, 2], f32[2, 2, 2, 4], i64[2, 1, 1, 2] % 16
    - f32[4, 2, 2, 2, 2], f32[4, 2, 4, 4, 4], [2] * 3, [2] * 3, i64[4, 2, 2, 2, 2] % 64

- ops: max_unpool3d
  rule: "* _ _ _, * _ _ _ -> * _ _ _"
  probe: kernel
  example: "*aten.max_pool3d_with_indices(f32[4, 2, 2, 2, 4], [2] * 3), [2, 2, 4], [2] * 3, [0] * 3"

- ops: fractional_max_pool2d
  rule: n c _ _, n c _ -> each n c _ _
  example: f32[4, 2, 5, 5], [2, 2], [3, 3], torch.rand(4, 2, 2)

- ops: fractional_max_pool3d
  rule: n c _ _ _, n c _ -> each n c _ _ _
  example: f32[4, 2, 4, 4, 4], [2] * 3, [2] * 3, torch.rand(4, 2, 3)

- ops: >-
    upsample_nearest1d.default upsample_nearest2d.default upsample_nearest3d.default
    _upsample_nearest_exact1d.default _upsample_nearest_exact2d.default
    _upsample_nearest_exact3d.default upsample_linear1d.default upsample_bilinear2d.default
    upsample_bicubic2d.default upsample_trilinear3d.default _upsample_bilinear2d_aa.default
    _upsample_bicubic2d_aa.default _upsample_lanczos2d_aa.default?
  rule: n c ... -> n c ...
  examples:
    - f32[2, 4, 3], [5]
    - f32[2, 4, 3], [5], True
    - f32[2, 4, 3, 4], [5, 3]
    - f32[2, 4, 3, 4], [5, 3], False
    - f32[2, 4, 2, 3, 4], [3, 5, 3]
    - f32[2, 4, 2, 3, 4], [3, 5, 3], True

- ops: >-
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward upsample_linear1d_backward upsample_bilinear2d_backward
    upsample_bicubic2d_backward upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa_backward _upsample_lanczos2d_aa_backward?
  rule: n c ... -> n c ...
  size: {input_size: out}
  examples:
    - f32[2, 4, 5], [5], [2, 4, 3]
    - f32[2, 4, 5], [5], [2, 4, 3], True
    - f32[2, 4, 5, 3], [5, 3], [2, 4, 3, 4]
    - f32[2, 4, 5, 3], [5, 3], [2, 4, 3, 4], False
    - f32[2, 4, 3, 5, 3], [3, 5, 3], [2, 4, 2, 3, 4]
    - f32[2, 4, 3, 5, 3], [3, 5, 3], [2, 4, 2, 3, 4], True

- ops: grid_sampler_2d grid_sampler_3d cudnn_grid_sampler
  rule: n c ..., n * _ -> n c *
  examples:
    - f32[2, 4, 3, 4], f32[2, 5, 2, 2], 0, 0, False
    - f32[2, 4, 3, 4, 2], f32[2, 5, 2, 4, 3], 0, 1, True

- ops: grid_sampler_2d_backward grid_sampler_3d_backward
  rule: n c *, n c ..., n * _ -> n c ..., n * _
  sum: c *
  examples:
    - f32[2, 4, 5, 2], f32[2, 4, 3, 4], f32[2, 5, 2, 2], 0, 0, False, [True, True]
    - f32[2, 2, 4, 2, 1], f32[2, 2, 3, 4, 2], f32[2, 4, 2, 1, 3], 0, 1, True, [True, True]

- ops: cudnn_grid_sampler_backward
  rule: n c ..., n * _, n c * -> n c ..., n * _
  sum: c *
