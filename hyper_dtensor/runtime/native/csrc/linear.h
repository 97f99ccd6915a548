// `linear` without a bias as one autograd node, since it makes up half of a transformer's ops.
//
// torch spells it as four ops and nodes in forward and eight ops in backward, of which nine are
// views. Here the same recipes run in the same order, but their results need no dispatch, no node
// and no Python object. Ranks differ in which recipes they have, so the node is made without them
// too: second derivatives would otherwise communicate in another order on each rank.
// It can't take a bias: torch hands that gradient on before it adds the input's to any other.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/linear_ops.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "gradient_sink.h"
#include "typed_kernel.h"

namespace hd {

// The ops of a linear layer. With `is_direct`, those that have a recipe run without torch's
// dispatcher, and their results have no Python class yet.
struct Ops {
  const Op &t = hooked.at("aten::t"), &view = hooked.at("aten::view");
  const Op &unsafe_view = hooked.at("aten::_unsafe_view"), &mm = hooked.at("aten::mm");
  bool is_direct = true;

  at::Tensor reshaped(const at::Tensor& x, c10::IntArrayRef sizes) const {
    at::Tensor found = is_direct && x.is_contiguous() ? viewed(view, x, sizes) : at::Tensor();
    return found.defined() ? found : shown(x).reshape(sizes);
  }

  at::Tensor unflattened(const at::Tensor& x, c10::IntArrayRef sizes) const {
    at::Tensor found = viewed(unsafe_view, x, sizes);
    return found.defined() ? found : at::_unsafe_view(shown(x), sizes);
  }

  at::Tensor transposed(const at::Tensor& x) const {
    at::Tensor found = viewed(t, x);
    return found.defined() ? found : shown(x).t();
  }

  // Undefined if `sink` has taken it.
  at::Tensor product(const at::Tensor& left, const at::Tensor& right, const GradientSink* sink = nullptr) const {
    Call call;
    const auto recipe = is_direct ? simple_recipe(mm, Recipe::NEW_TENSORS, call, left, right) : nullptr;
    if (!recipe) return shown(left).mm(shown(right));
    c10::impl::ExcludeDispatchKeyGuard below(ABOVE_PYTHON);
    prepare_operands(*recipe, call);
    const at::Tensor &a = call.operands[0].shard(), &b = call.operands[1].shard();
    const SpecPtr& spec = recipe->steps.back().specs[0];
    return sink && sink->takes(a, b, spec) ? at::Tensor() : wrapped(a.mm(b), spec);
  }

 private:
  at::Tensor viewed(const Op& op, const at::Tensor& x, const auto&... sizes) const {
    Call call;
    const auto recipe = is_direct ? simple_recipe(op, Recipe::ONE_VIEW, call, x, sizes...) : nullptr;
    return recipe ? only_view(*recipe, call) : at::Tensor();
  }
};

inline Ints as_matrix(c10::IntArrayRef sizes) {
  return {c10::multiply_integers(sizes.slice(0, sizes.size() - 1)), sizes.back()};
}

// A view of an operand, as torch's node keeps. A later change to the operand's `.data` or to its
// history doesn't reach it.
class Factor {
 public:
  Factor() = default;
  Factor(const at::Tensor& operand, at::Tensor view)
      : view_(std::move(view)), counter_(torch::autograd::impl::version_counter(operand)),
        version_(counter_.current_version()) {}

  // With grad mode on, `invert` gives the operand again, and `take` the view with a history.
  at::Tensor unpack(const torch::autograd::Edge& edge, const auto& invert, const auto& take) const {
    TORCH_CHECK(!is_freed_, torch::autograd::ERR_BACKWARD_TWICE);
    if (!view_.defined()) return view_;
    TORCH_CHECK(counter_.current_version() == version_,
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "an operand of linear is at version ", counter_.current_version(), "; expected version ", version_);
    if (!c10::GradMode::is_enabled()) return view_;
    at::Tensor operand;
    {
      at::AutoDispatchBelowADInplaceOrView below;
      operand = shown(invert(view_));
    }
    torch::autograd::impl::set_version_counter(operand, counter_);
    if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(operand, edge);
    return take(operand);
  }

  void free() {
    is_freed_ |= view_.defined();
    view_.reset();
  }

 private:
  at::Tensor view_;
  c10::VariableVersion counter_;
  uint32_t version_ = 0;
  bool is_freed_ = false;
};

class LinearBackward : public torch::autograd::Node {
 public:
  LinearBackward(const Ops& ops, const at::Tensor& x, const at::Tensor& weight, at::Tensor rows, at::Tensor columns)
      : Node(torch::autograd::collect_next_edges(x, weight)), ops_(ops), sizes_(x.sizes()) {
    if (weight.requires_grad()) rows_ = {x, std::move(rows)};
    if (x.requires_grad()) columns_ = {weight, std::move(columns)};
  }

  std::string name() const override { return "ShardedLinearBackward"; }

  // The operands of the product: the input as a matrix, and the transposed weight.
  std::pair<at::Tensor, at::Tensor> factors() {
    std::lock_guard lock(mutex_);
    auto as_input = [&](const at::Tensor& rows) { return shown(rows).reshape(sizes_); };
    auto as_rows = [&](const at::Tensor& x) { return x.reshape(as_matrix(sizes_)); };
    auto transposed = [](const at::Tensor& x) { return shown(x).t(); };
    return {rows_.unpack(next_edge(0), as_input, as_rows), columns_.unpack(next_edge(1), transposed, transposed)};
  }

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    const auto [rows, columns] = factors();
    const at::Tensor& given = grads[0];
    if (!given.defined()) return {{}, {}};
    Ops ops = ops_;
    ops.is_direct = !c10::GradMode::is_enabled() && !is_mode_active() && !has_tangent(given) &&
                    has_only_autograd(c10::impl::computeDispatchKeySet(given.key_set(), DispatchKeySet::FULL));
    const at::Tensor grad = ops.reshaped(given, as_matrix(given.sizes()));
    at::Tensor of_x, of_weight;
    if (task_should_compute_output(1)) {
      const GradientSink sink(*this, 1);
      of_weight = ops.product(ops.transposed(grad), rows, &sink);
    }
    if (task_should_compute_output(0)) of_x = ops.reshaped(ops.product(grad, ops.transposed(columns)), sizes_);
    Gil gil;
    return {shown(of_x), shown(of_weight)};
  }

  void release_variables() override {
    std::lock_guard lock(mutex_);
    rows_.free();
    columns_.free();
  }

 private:
  const Ops& ops_;
  const Ints sizes_;
  Factor rows_, columns_;
};

class LinearKernel : public Snapshot<at::_ops::linear> {
 public:
  at::Tensor operator()(DispatchKeySet keys, const at::Tensor& x, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias) {
    const bool is_tracked =
        keys.has(DispatchKey::AutogradFunctionality) && torch::autograd::compute_requires_grad(x, weight);
    if ((bias && bias->defined()) || !is_usual(keys, x, weight) || (is_tracked && !may_track(x, weight))) {
      return Snapshot::operator()(keys, x, weight, bias);
    }
    Ints sizes(x.sizes());
    sizes.back() = weight.size(0);
    at::Tensor columns, rows, y;
    {
      at::AutoDispatchBelowADInplaceOrView below;
      columns = ops_.transposed(weight);
      rows = ops_.reshaped(x, as_matrix(x.sizes()));
      y = shown(ops_.unflattened(ops_.product(rows, columns), sizes));
    }
    if (is_tracked) {
      torch::autograd::set_history(y, make_node<LinearBackward>(ops_, x, weight, std::move(rows), std::move(columns)));
    }
    return y;
  }

 private:
  const Ops& ops_ = *new Ops;  // never freed: graphs may outlive the dispatcher

  // Whether torch would take those steps, and nothing else needs to see them.
  static bool is_usual(DispatchKeySet keys, const at::Tensor& x, const at::Tensor& weight) {
    if (!is_sharded(x) || !is_sharded(weight) || !has_only_autograd(keys) || is_mode_active()) return false;
    const Spec& spec = *Sharded::of(x)->spec;  // of a pending sum, torch's node can save the total
    if (spec.reduced || spec.mesh != Sharded::of(weight)->spec->mesh) return false;
    if (x.dim() < 3 || weight.dim() != 2 || weight.size(0) < 2 || weight.size(1) < 2) return false;
    if (!x.numel() || !x.is_floating_point() || !weight.is_contiguous()) return false;
    for (int64_t d = x.dim(), step = 1; d--; step *= x.size(d)) {
      if (x.stride(d) != step) return false;  // even in a dim of size 1, torch would take `bmm`
    }
    return !has_tangent(x) && !has_tangent(weight);
  }

  // A leaf's gradient, like a bias's, would be handed on in another order.
  static bool may_track(const at::Tensor& x, const at::Tensor& weight) {
    if ((x.requires_grad() && x.is_leaf()) || at::SavedTensorDefaultHooks::get_hooks()) return false;
    return !x.is_inference() && !weight.is_inference();
  }
};

}  // namespace hd
