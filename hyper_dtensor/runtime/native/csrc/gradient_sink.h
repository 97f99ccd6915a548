// Has a product's own kernel write a weight's gradient where it must end: in `.grad`, or in a bucket.
//
// That is AccumulateGrad's work, so nothing may be looking at what passes to that node. Ranks differ
// in whether they do it, and the kernels may round in their own ways. So it is not for a gradient of
// which several ranks have copies, nor for one of several, whose sum could communicate.
#pragma once

#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "bucket_filler.h"
#include "node.h"

namespace hd {

// leaf_hooks.may_add_in_place, and the hook that leaf_hooks.py gives every leaf.
inline PyObject *may_add_in_place = nullptr, *leaf_hook = nullptr;

// What is asked once about the running backward pass.
class Pass {
 public:
  static Pass& current() {
    thread_local Pass found;
    if (const int now = torch::autograd::get_current_graph_task_id(); found.id_ != now) found = Pass(now);
    return found;
  }

  bool has_one_edge_to(const torch::autograd::Node* node) {
    if (edges_.empty()) {
      for (const auto* each : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
        for (const auto& edge : each->next_edges()) ++edges_[edge.function.get()];
      }
    }
    return edges_[node] == 1;
  }

  bool may_add(bool is_final) {
    if (!may_add_[is_final]) {
      Gil gil;
      may_add_[is_final] = checked(PyObject_CallOneArg(may_add_in_place, is_final ? Py_True : Py_False)).ptr() == Py_True;
    }
    return *may_add_[is_final];
  }

 private:
  explicit Pass(int id = -1) : id_(id) {}
  int id_;
  ska::flat_hash_map<const torch::autograd::Node*, int> edges_;
  std::optional<bool> may_add_[2];
};

class GradientSink {
 public:
  // Of the gradient that leaves `node` by that edge.
  GradientSink(torch::autograd::Node& node, size_t edge)
      : node_(node), next_(dynamic_cast<torch::autograd::AccumulateGrad*>(node.next_edge(edge).function.get())) {}

  // Whether the product of these shards, which lies as `spec` says, has become the leaf's.
  bool takes(const at::Tensor& left, const at::Tensor& right, const SpecPtr& spec) const {
    const Sharded* leaf = next_ && leaf_hook && !spec->has_copies ? Sharded::of(next_->variable) : nullptr;
    if (!leaf || !leaf->requires_grad()) return false;
    const at::Tensor grad = next_->variable.grad();
    return grad.defined() ? adds(grad, *leaf, left, right, spec) : stages(*leaf, left, right, spec);
  }

 private:
  struct Lock : torch::autograd::Node {
    static std::lock_guard<std::mutex> of(Node& node) { return std::lock_guard(node.*(&Lock::mutex_)); }
  };

  torch::autograd::Node& node_;
  torch::autograd::AccumulateGrad* next_;

  bool adds(const at::Tensor& grad, const Sharded& leaf, const at::Tensor& left, const at::Tensor& right,
            const SpecPtr& spec) const {
    const Sharded* total = Sharded::of(grad);
    if (!total || total->spec != spec || !Pass::current().may_add(spec == leaf.spec && !spec->reduced)) return false;
    AliasState* state = total->state_if_any();
    if ((state && state->flags & ~COUNT) || grad.requires_grad() || grad.is_inference() || is_watched()) return false;
    const auto lock = Lock::of(*next_);
    total->local.addmm_(left, right);
    grad.unsafeGetTensorImpl()->bump_version();
    if (state && state->flags) state->root.unsafeGetTensorImpl()->bump_version();
    return true;
  }

  // AccumulateGrad would run next, so buckets fill in the same order either way.
  bool stages(const Sharded& leaf, const at::Tensor& left, const at::Tensor& right, const SpecPtr& spec) const {
    if (spec->reduced != leaf.spec || !(left.is_cpu() || left.is_cuda())) return false;
    if (next_->variable.grad_dtype() != spec->dtype.toScalarType()) return false;
    at::Tensor grad;
    if (Gil gil; !is_watched()) grad = shown(BucketFiller::reserve(spec, left));
    if (!grad.defined()) return false;
    at::mm_out(Sharded::of(grad)->local, left, right);
    const auto lock = Lock::of(*next_);
    next_->variable.mutable_grad() = std::move(grad);
    return true;
  }

  bool is_watched() const {
    using namespace torch::autograd;
    if (!get_current_graph_task_exec_info()->empty() || AnomalyMode::is_enabled()) return true;
    if (!node_.post_hooks().empty() || !next_->pre_hooks().empty() || !next_->post_hooks().empty()) return true;
    if (node_.stream() != next_->stream() || !impl::hooks(next_->variable).empty()) return true;
    return !has_only_our_hook() || !Pass::current().has_one_edge_to(next_);
  }

  bool has_only_our_hook() const {
    Gil gil;
    const py::object leaf = checked(THPVariable_Wrap(next_->variable));
    PyObject *hooks = reinterpret_cast<THPVariable*>(leaf.ptr())->post_accumulate_grad_hooks, *first;
    Py_ssize_t at = 0;
    return hooks && PyDict_Size(hooks) == 1 && PyDict_Next(hooks, &at, nullptr, &first) && first == leaf_hook;
  }
};

}  // namespace hd
