"""The statements that random programs are made of. `programs.Blanks` fills in the braces.

Values stay small integers, so that comparisons and indices don't depend on the order of a sum.
Ops that round are therefore only `OBSERVED`: their results are compared and then dropped.
"""


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


VIEWS = _lines("""
    {x}[{basic}]
    {x}[{basic}]
    {x}[{basic}]
    {x}[{basic}]
    {x}.view({reshaped})
    {x}.view({reshaped})
    {x}.reshape({reshaped})
    {x}.reshape({reshaped})
    {x}.flatten()
    {x}.flatten({d})
    {x}.unflatten({d}, {factors})
    {x}.transpose({dim}, {dim})
    {x}.permute({permutation})
    {x}.movedim({dim}, {dim})
    {x}.squeeze()
    {x}.squeeze({dim})
    {x}.unsqueeze({dim})
    {x}.expand({expanded})
    {x}.select({d}, {position})
    {x}.narrow({d}, {position}, {small})
    {x}.chunk({small}, {dim})[{end}]
    {x}.split({small}, {dim})[{end}]
    {x}.tensor_split({small}, {dim})[{end}]
    {x}.unbind({dim})[{end}]
    {x}.diagonal({offset}, {dim}, {dim})
    {x}.unfold({dim}, {small}, {small})
    {x}.as_strided({window})
    {x}.detach()
    {x}.data
    {x}.contiguous()
    {x}{reinterpreted}
    {x}.conj()
    {x}.resolve_conj()
""")

FUNCTIONS = _lines("""
    {x} + {operand}
    {x} - {operand}
    {operand} - {x}
    {x} * {operand}
    {x} * {scalar}
    {x} / 2
    {x}.add({like}, alpha=2)
    -{x}
    {x}.abs()
    {x}.clamp(-1, 2)
    {x}.relu()
    {x}.maximum({like})
    {x}.gt({operand})
    {x}.eq({operand})
    {x} > {scalar}
    {x}.isnan()
    {x}.nan_to_num(1, 2, -2).to({dtype})
    {x}.double()
    {x}.clone()
    torch.where({mask}, {x}, {operand})
    {x}.masked_fill({mask}, {scalar})
    {x}.sum()
    {x}.sum({dims}, keepdim={flag})
    {x}.sum({dims}, keepdim={flag})
    (lambda total: total.mul_(total))({x}.detach().sum({dims}))
    {x}.amax({dims}, keepdim={flag})
    {x}.detach().min()
    {x}.max({dim}, {flag})[{end}]
    {x}.argmin({dim})
    {x}.argmax()
    {x}.any({dim})
    {x}.all()
    {x}.nan_to_num(1, 2, -2).sign().prod({dim})
    {x}.count_nonzero({dim})
    {x}.cumsum({dim})
    {x}.cummax({dim})[{end}]
    {x}.sort(stable=True, dim={dim}, descending={flag})[{end}]
    {x}.detach().topk({small}, {dim})[0]
    {x} @ {matrix}
    {x} @ {x}.mT
    torch.outer({x}.flatten()[:5], {y}.flatten()[:4])
    torch.cat([{x}, {same}], {dim})
    torch.cat([{x}, {x}[{basic}], {y}], {dim})
    torch.stack([{same}, {x}], {dim})
    {x}.flip({dims})
    {x}.roll({offset}, {dim})
    {x}.tril({offset})
    {x}.repeat({repeats})
    F.pad({x}, ({offset}, {small}))
    {x}[{fancy}]
    {x}[{mask}]
    {x}.index_select({d}, {index})
    {x}.gather({d}, {indices})
    {x}.nonzero()
    torch.zeros_like({x})
    torch.full_like({x}, {scalar})
    {x}.new_ones({reshaped})
    torch._foreach_add([{x}, {y}], {scalar})[{end}]
    (torch.rand_like({x}) * 4).floor()
    torch.randint_like({x}, 5)
    F.dropout({x}, 0.5)
    copy.deepcopy({x}.detach())
    pickle.loads(pickle.dumps({x}.detach().contiguous()))
    move({x}, {placements})
    move({x}, {placements})
    gather({x})
""")

# These give each element of the target its own value, so it must not overlap itself.
WRITES = _lines("""
    {x}.add_({source})
    {x}.sub_({source})
    {x}.mul_({source})
    {x}.add_({scalar})
    {x}.mul_({scalar})
    {x}.neg_()
    {x}.clamp_(-1, 2)
    {x}.relu_()
    {x}.copy_({source})
    {x}.copy_({source})
    {x}.addcmul_({source}, {source})
    {x}.masked_fill_({mask}, {scalar})
    {x}.cumsum_({dim})
    {x}.tril_()
    {x}.resize_({reshaped})
    {x}[{basic}] = {scalar}
    {x}[{part}] = {filling}
    {x}[{part}] += {filling}
    {x}[{mask}] = {scalar}
    {x}[{fancy}] = {scalar}
    {x}[{fancy}] += 1
    {x}.index_fill_({d}, {index}, {scalar})
    {x}.scatter_add_({d}, {indices}, {same}.clone())
    {x}.data.add_({source})
    {x}.detach().mul_(2)
    with torch.no_grad(): {x}.sub_({source})
    torch.add({source}, {twin}, out={x})
    torch.neg({twin}, out={x})
    torch.sum(torch.stack([{same}, {same}]), 0, out={x})
    torch.cumsum({same}.clone(), {dim}, out={x})
    torch._foreach_mul_([{x}, {apart}], 2)
    torch._foreach_add_([{x}], [{twin}])
    {x}.random_(0, 4)
    {x}.bernoulli_(0.5)
    {x}.normal_().round_()
    {x}.uniform_(-3, 3, generator=torch.Generator().manual_seed({small})).floor_()
    shard({x}).zero_()
    double_shard({x})
""")

FILLS = _lines("""
    {x}.zero_()
    {x}.fill_({scalar})
    {x}[{basic}].fill_({y}.detach().sum())
""")

METADATA = _lines("""
    {x}.squeeze_()
    {x}.unsqueeze_({dim})
    {x}.transpose_({dim}, {dim})
    {x}.as_strided_({window})
    {x}.resize_({small}, {small}).fill_(1)
    torch.mul({y}.detach().clone(), 2, out={x}.resize_(0))
    {x}.detach_()
    {x}.requires_grad_({flag})
    {x}.requires_grad_()
    {sharded}.data = {sharded}.data
    {sharded}.set_({sharded})
""")

BACKWARD = _lines("""
    ({x} * {same}).sum().backward(retain_graph=True)
    {x}.backward({same}.detach().clone(), retain_graph=True)
    with hd.accumulating(): {x}.sum().backward(retain_graph=True)
    {new} = torch.autograd.grad({x}, {leaf}, {same}, create_graph=True)[0].contiguous().clone()
    {new} = {leaf}.grad.clone()
    {leaf}.grad.mul_(2)
    {leaf}.grad = None
""")

ASIDES = _lines("""
    del {x}
    peek({x})
    with torch.inference_mode(): {new} = {x}.detach() * 2
    with torch.inference_mode(): {new} = {x}.detach()[{basic}]
    with torch.inference_mode(): {x}[{basic}] = {scalar}
""")

OBSERVED = _lines("""
    {x}
    {x}
    {x}.tolist()
    {x}.sum().item()
    bool({x})
    len(repr({x})) > 0
    torch.equal({x}, {y})
    {x} / {like}.abs()
    {x}.bfloat16()
    {x}.tanh()
    {x}.mean({dims})
    {x}.mean()
    {x}.var({dims})
    {x}.norm()
    {x}.softmax({dim})
    {x}.logsumexp({dims})
    {x}.detach().median()
    torch.randn_like({x})
    list({x})
""")
