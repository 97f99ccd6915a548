// Has autograd save the total of an operand that an op reduces, and not this rank's term as well.
//
// Autograd saves operands before the op runs. So it gets a private alias with the same history and
// version, which afterwards becomes the total. The graph and its collectives stay as they were.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/variable.h>

#include "node.h"
#include "recipe.h"

namespace hd {

class SavedTotals {
 public:
  static bool is_large_term(const at::Tensor& tensor) {
    const Sharded* x = Sharded::of(tensor);
    return x && x->spec->reduced && x->local.nbytes() >= LEAST_BYTES;
  }

  // Observers name operands by their identity.
  static bool may_replace() {
    return c10::GradMode::is_enabled() && !at::SavedTensorDefaultHooks::get_hooks() && !is_observed();
  }

  void replace(c10::IValue& argument) {
    if (!argument.isTensor() || !is_large_term(argument.toTensor())) return;
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.grad_fn() || has_tangent(tensor)) return;
    const auto known = std::ranges::find_if(aliases_, [&](const auto& each) { return each.first.is_same(tensor); });
    argument = known != aliases_.end() ? known->second : aliases_.emplace_back(tensor, alias_of(tensor)).second;
  }

  void settle() {
    Gil gil;
    for (const auto& [original, alias] : aliases_) {
      Sharded& x = *Sharded::of(alias);
      const AliasStatePtr state = x.state();
      Operand operand{&alias, &x, &x.spec};
      if ((state->flags & ~COUNT) != SUM || !x.spec->reduced || !Call::use_total(*state, operand)) continue;
      x.local = std::move(operand.replacement);
      x.spec = SpecPtr(*operand.spec);
      x.set_state({});
    }
    aliases_.clear();
  }

 private:
  static constexpr size_t LEAST_BYTES = 1 << 16;  // less is not worth the time
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> aliases_;  // after their originals

  static at::Tensor alias_of(const at::Tensor& tensor) {
    namespace impl = torch::autograd::impl;
    const Sharded& x = *Sharded::of(tensor);
    const at::Tensor alias = x.view(x.local, x.spec, x.storage_offset());
    impl::set_version_counter(alias, impl::version_counter(tensor));
    impl::set_gradient_edge(alias, impl::gradient_edge(tensor));
    return shown(alias);
  }
};

}  // namespace hd
