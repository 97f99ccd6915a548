// The autograd node of a plain stand-in that shares its parameter's memory: see fsdp/local_weights.py.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "node.h"
#include "recipe.h"

namespace hd {

// Python turns a gradient into the parameter's. Once it has only wrapped one, the node does the same
// to others like it, in the passes that the GradientLog allows.
class StandInBackward : public torch::autograd::Node {
 public:
  StandInBackward(const at::Tensor& parameter, py::object convert, py::object log, py::object name)
      : Node(FIRST, torch::autograd::collect_next_edges(parameter)),
        convert_{std::move(convert)}, log_{std::move(log)}, name_{std::move(name)} {}

  std::string name() const override { return "StandInBackward"; }

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override {
    const at::Tensor& grad = grads[0];
    if (!grad.defined()) return grads;
    const bool is_ordinary = !grad.requires_grad() && !has_tangent(grad) && !is_mode_active();
    Gil gil;
    if (is_ordinary && usual_ && grad.key_set() == keys_ && grad.dtype() == usual_->dtype &&
        grad.sizes() == c10::IntArrayRef(usual_->local_sizes) && is_packed(grad, *usual_) &&
        log_.object.attr("direct_pass").cast<int>() == torch::autograd::get_current_graph_task_id() &&
        (has_earlier_gradient() || !log_.object.attr("keeps_terms").cast<bool>())) {
      py::list(log_.object.attr("made")).append(name_.object);
      return {shown(Sharded::fresh(grad, usual_))};
    }
    const py::object found = checked(PyObject_CallOneArg(convert_.object.ptr(), py::cast(grad).ptr()));
    const at::Tensor result = found.cast<at::Tensor>();
    if (const Sharded* x = Sharded::of(result); x && is_ordinary && x->local.is_same(grad)) {
      usual_ = x->spec;
      keys_ = grad.key_set();
    }
    return {result};
  }

 private:
  static constexpr uint64_t FIRST = 1ULL << 62;  // as autograd_graph.run_when_ready has it
  Function convert_, log_, name_;
  SpecPtr usual_;
  c10::DispatchKeySet keys_;

  bool has_earlier_gradient() const {
    const auto* next = dynamic_cast<torch::autograd::AccumulateGrad*>(next_edge(0).function.get());
    return next && next->variable.grad().defined();
  }
};

inline void link_stand_in(const at::Tensor& x, const at::Tensor& parameter, py::object convert,
                          py::object log, py::object name) {
  torch::autograd::set_history(x, make_node<StandInBackward>(parameter, convert, log, name));
}

}  // namespace hd
