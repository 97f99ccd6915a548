// The autograd nodes that every rank of a pipeline has for the stages of all others.
#pragma once

#include "node.h"
#include "recipe.h"

namespace hd {

// As _Bring in parallel/pipeline/moving.py.
struct BringBackward : torch::autograd::Node {
  explicit BringBackward(const at::Tensor& x) : Node(torch::autograd::collect_next_edges(x)) {}
  std::string name() const override { return "BringBackward"; }
  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override { return grads; }
};

inline void pass_gradient_to(const at::Tensor& x, const at::Tensor& copy) {
  torch::autograd::set_history(copy, make_node<BringBackward>(x));
}

inline at::Tensor absent(const SpecPtr& spec, const at::Tensor& anchor) {
  return Sharded::fresh(blank(*spec, anchor), spec);
}

// As _Skip in parallel/pipeline/skipping.py.
class SkipBackward : public torch::autograd::Node {
 public:
  SkipBackward(py::handle fetch, const Specs& results, at::Tensor anchor, at::TensorList inputs)
      : Node(torch::autograd::collect_next_edges(inputs)), results_(results), anchor_(std::move(anchor)) {
    fetch_.object = py::reinterpret_borrow<py::object>(fetch);
    for (const at::Tensor& x : inputs) inputs_.push_back(Sharded::of(x)->spec);
  }

  std::string name() const override { return "SkipBackward"; }

  // A gradient that lies as its result does is at the layer's stage already.
  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    bool has_gradient = false, needs_fetching = false;
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined()) continue;
      const Sharded* grad = Sharded::of(grads[i]);
      has_gradient = true;
      needs_fetching |= !grad || grad->spec != results_[i];
    }
    torch::autograd::variable_list found(inputs_.size());
    Gil gil;
    if (needs_fetching) checked(PyObject_CallOneArg(fetch_.object.ptr(), py::cast(grads).ptr()));
    for (size_t i = 0; has_gradient && i < found.size(); ++i) adopt(found[i] = absent(inputs_[i], anchor_));
    return found;
  }

 private:
  Function fetch_;
  Specs results_, inputs_;
  at::Tensor anchor_;
};

// The layer's new results, all of which need gradients. None if an input needs Python.
inline py::object skip(py::handle fetch, const py::list& specs, const at::Tensor& anchor,
                       const std::vector<at::Tensor>& inputs) {
  auto is_usual = [](const at::Tensor& x) { return Sharded::of(x) && Sharded::of(x)->spec->is_dense; };
  if (inputs.empty() || is_mode_active() || !std::ranges::all_of(inputs, is_usual)) return py::none();
  const Specs results = specs_of(specs);
  const auto node = make_node<SkipBackward>(fetch, results, anchor, inputs);
  py::list found;
  for (const SpecPtr& spec : results) {
    const at::Tensor y = absent(spec, anchor);
    torch::autograd::set_history(y, node);
    found.append(shown(y));
  }
  return found;
}

}  // namespace hd
