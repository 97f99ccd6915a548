# Batched linear algebra, distances and Fourier transforms. Factorisations that raise for some
# values, and `solve`, are in rules/coded/linalg.py.

- ops: linalg_cholesky_ex linalg_inv_ex
  rule: "* _ _ -> * _ _, *"
  when: {check_errors: false}
  example: &definite f32[4, 2, 3, 3] / 4 + 2 * torch.eye(3)

- ops: linalg_lu_factor_ex linalg_ldl_factor_ex
  rule: "* _ _ -> * _ _, * _, *"
  when: {check_errors: false}
  example: *definite

- ops: linalg_lu linalg_qr linalg_matrix_exp
  rule: "* _ _ -> each * _ _"
  examples:
    - f32[4, 2, 3, 3]
    - f32[2, 4, 3], "r"

- ops: geqrf
  rule: "* _ _ -> * _ _, * _"
  example: f32[4, 2, 4, 3]

- ops: _linalg_det
  rule: "* _ _ -> *, * _ _, * _"
  example: f32[4, 2, 3, 3]

- ops: _linalg_slogdet
  rule: "* _ _ -> *, *, * _ _, * _"
  example: f32[4, 2, 3, 3]

- ops: lu_unpack
  rule: "* _ _, * _ -> each * _ _"
  example: "*torch.linalg.lu_factor(f32[4, 2, 3, 3])"

- ops: linalg_householder_product
  rule: "* _ _, * _ -> * _ _"
  example: "*torch.geqrf(f32[4, 2, 4, 3])"

- ops: ormqr
  rule: "* _ _, * _, * _ k -> * _ k"
  when: {left: true}
  example: "*torch.geqrf(f32[4, 3, 3]), f32[4, 3, 2]"

- ops: ormqr
  rule: "* _ _, * _, * k _ -> * k _"
  when: {left: false}
  example: "*torch.geqrf(f32[4, 3, 3]), f32[4, 2, 3], False"

- ops: linalg_solve_triangular
  rule: "* _ _, * _ k -> * _ k"
  when: {left: true}
  probe: kernel
  example: f32[4, 1, 3, 3] + 5, f32[2, 3, 4], upper=True

- ops: linalg_solve_triangular
  rule: "* _ _, * k _ -> * k _"
  when: {left: false}
  probe: kernel
  example: f32[4, 3, 3] + 5, f32[4, 2, 3], upper=True, left=False

- ops: linalg_lu_solve linalg_ldl_solve
  rule: "* _ _, * _, * _ k -> * _ k"
  when: {left: true}
  example: "*torch.linalg.lu_factor(f32[4, 3, 3] + 5 * torch.eye(3)), f32[4, 3, 2]"

- ops: linalg_lu_solve
  rule: "* _ _, * _, * k _ -> * k _"
  when: {left: false}
  example: "*torch.linalg.lu_factor(f32[4, 3, 3] + 5 * torch.eye(3)), f32[4, 2, 3], left=False"

- ops: cholesky_solve
  rule: "* _ k, * _ _ -> * _ k"
  example: f32[4, 3, 2], f32[4, 3, 3] + 5

- ops: triangular_solve
  rule: "* _ _, * _ _ -> each * _ _"
  example: f32[4, 3, 2], f32[4, 3, 3] + 5

- ops: linalg_cross
  rule: "~{dim:_}, ~{dim:_} -> {dim:_}"
  example: f32[4, 3, 1], f32[4, 3, 2], dim=1

- ops: _cdist_forward _euclidean_dist
  rule: "* p _, * r _ -> * p r"
  examples:
    - f32[2, 4, 3], f32[2, 5, 3]
    - f32[2, 4, 3], f32[5, 3], 3.0, None

- ops: _cdist_backward
  rule: "* p r, * p _, * r _, * p r -> * p _"
  sum: r
  example: f32[2, 4, 5], f32[2, 4, 3], f32[2, 5, 3], 2.0, f32[2, 4, 5].abs() + 1

- ops: _fft_r2c _fft_c2c _fft_c2r
  rule: "{dim:_} -> {dim:_}"
  probe: kernel
  examples:
    - f32[4, 6, 2], [1], 0, True
    - c64[4, 6, 2], [1], 1, True
    - c64[3, 4, 4], [0, 2], 1, 6
