// The boxed kernel that looks a call up, and either replays it or passes it on.
#pragma once

#include "cache.h"
#include "saved_totals.h"

namespace hd {

using c10::DispatchKey;
using c10::DispatchKeySet;

inline std::atomic<uint64_t> hits{0};

// The ops that have our kernels, by name. Guarded by the GIL.
inline auto& hooked = *new std::unordered_map<std::string, Op>;

// The call that Python is working on, so that it can leave a recipe for the next one.
struct Miss {
  static inline thread_local Miss* current = nullptr;
  Op& op;
  torch::jit::Stack arguments;
  Miss* outer = std::exchange(current, this);
  ~Miss() { current = outer; }
};

inline bool is_sharded(const at::Tensor& x) { return Sharded::of(x); }

inline bool is_tracked(const at::Tensor& x) {
  if (!x.unsafeGetTensorImpl()->autograd_meta()) return false;
  return (c10::GradMode::is_enabled() && x.requires_grad()) || has_tangent(x);
}

// Whether nothing but autograd comes between a call with these keys and Python.
inline bool has_only_autograd(DispatchKeySet keys) {
  static constexpr auto OTHERS =
      DispatchKeySet(DispatchKeySet::FULL) ^
      DispatchKeySet(DispatchKeySet::RAW, c10::full_backend_mask) ^
      DispatchKeySet({DispatchKey::PythonTLSSnapshot, DispatchKey::AutogradFunctionality,
                      DispatchKey::ADInplaceOrView, DispatchKey::Python, DispatchKey::BackendSelect,
                      DispatchKey::Dense});
  return !(keys.raw_repr() & OTHERS.raw_repr()) && keys.has(DispatchKey::Python);
}

// And whether its one job besides recording the op is a version bump.
inline bool only_autograd_follows(const Facts& facts, DispatchKeySet keys) {
  return !facts.is_view && has_only_autograd(keys) && facts.written == keys.has(DispatchKey::ADInplaceOrView);
}

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(Op& op, c10::SafeKernelFunction next, bool is_early)
      : op_(op), next_(std::move(next)), is_early_(is_early) {}

  void operator()(const c10::OperatorHandle& handle, DispatchKeySet keys, torch::jit::Stack* stack) {
    const size_t count = handle.schema().arguments().size();
    const auto arguments = torch::jit::last(*stack, count);
    const bool is_ours = !is_mode_active() && std::ranges::any_of(arguments, has<is_sharded>) &&
                         std::ranges::none_of(arguments, has<is_nested>);
    const Op::Status status = is_ours ? op_.status.load() : Op::UNKNOWN;
    if (status == Op::DESCRIBED && (!is_early_ || may_skip(keys, arguments))) {
      if (replay(handle, count, *stack)) return;
    }
    if (is_early_ && status == Op::DESCRIBED && may_save_totals(keys, arguments)) {
      SavedTotals totals;
      for (size_t i = stack->size() - count; i < stack->size(); ++i) totals.replace((*stack)[i]);
      next_.callBoxed(handle, keys, stack);
      return totals.settle();
    }
    if (is_early_) return next_.callBoxed(handle, keys, stack);
    if (status == Op::DECOMPOSES) return decompose(handle, *stack);
    Miss miss{op_, is_ours ? arguments.vec() : torch::jit::Stack()};
    next_.callBoxed(handle, keys, stack);
  }

 private:
  Op& op_;
  c10::SafeKernelFunction next_;
  bool is_early_;

  template <bool (*test)(const at::Tensor&)>
  static bool has(const c10::IValue& value) {
    if (value.isList()) return std::ranges::any_of(value.toListRef(), has<test>);
    return value.isTensor() && test(value.toTensor());
  }

  // It has no sizes to make a key of, and kernels of its own for ops that otherwise decompose.
  static bool is_nested(const at::Tensor& x) { return x.is_nested(); }

  bool may_skip(DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments) const {
    if (!only_autograd_follows(op_.facts, keys)) return false;
    if (op_.facts.written && (!arguments[0].isTensor() || arguments[0].toTensor().is_inference())) {
      return false;
    }
    return std::ranges::none_of(arguments, has<is_tracked>);
  }

  bool may_save_totals(DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments) const {
    return std::ranges::any_of(arguments, has<SavedTotals::is_large_term>) && !op_.facts.written &&
           only_autograd_follows(op_.facts, keys) && SavedTotals::may_replace();
  }

  bool replay(const c10::OperatorHandle& handle, size_t count, torch::jit::Stack& stack) const {
    Call call;
    const auto recipe = recipe_for(op_, torch::jit::last(stack, count), call);
    const bool bumps = is_early_ && op_.facts.written;
    if (!recipe || (bumps && !recipe->ends_with(Step::RETURN_SELF))) return false;
    hits.fetch_add(1, std::memory_order_relaxed);
    recipe->run(&handle, call, count, stack);
    if (bumps) stack.back().toTensor().unsafeGetTensorImpl()->bump_version();
    return true;
  }
};

}  // namespace hd
