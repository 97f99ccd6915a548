# Scans, sorting and searching.

- ops: cumsum
  rule: "{dim:_} -> {dim:_}"
  linear: self
  example: f32[4, 3, 2], 1

- ops: cumprod logcumsumexp _logcumsumexp cummax cummin sort
  rule: "{dim:_} -> each {dim:_}"
  example: f32[4, 3, 2], 1

- ops: topk
  rule: "{dim:_} -> each {dim:_}"
  example: f32[4, 3, 2], 2, 1

- ops: searchsorted.Tensor
  rule: "* _, * k, * _ -> * k"
  examples:
    - f32[5].sort().values, f32[4, 2]
    - f32[4, 5].sort().values, f32[4, 2]

- ops: bucketize.Tensor isin.Tensor_Tensor
  rule: "*, ... -> *"
  example: i64[4, 2] % 9, torch.tensor([1, 2, 5, 7])

- ops: isin.Tensor_Scalar
  rule: "* -> *"
  example: i64[4, 2] % 3, 1
