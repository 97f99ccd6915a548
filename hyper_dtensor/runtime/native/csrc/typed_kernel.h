// The same kernels with C++ signatures, for the ops whose signatures are the most common.
//
// A boxed kernel has torch put the arguments on a stack and take them off again, up to three times
// for one op, and each tensor that Python owns then costs the GIL. That is half of a warm op's
// overhead. These kernels run the simplest recipes without it, and leave all else to the boxed ones.
#pragma once

#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/slice_backward_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>

#include "kernel.h"

namespace hd {

// torch's own kernel for PythonTLSSnapshot only notes the thread's keys, and goes on to these.
constexpr DispatchKeySet AFTER_SNAPSHOT(DispatchKeySet::FULL_AFTER, DispatchKey::PythonTLSSnapshot);

// That kernel without boxing, for an op that torch decomposes before any recipe could apply.
template <class Composite, class Signature = typename Composite::schema>
struct Snapshot;

template <class Composite, class Result, class... Args>
struct Snapshot<Composite, Result(Args...)> : c10::OperatorKernel {
  Result operator()(DispatchKeySet keys, Args... args) {
    at::impl::MaybeSetTLSOnEntryGuard snapshot;
    return Composite::redispatch(keys & AFTER_SNAPSHOT, args...);
  }
};

template <class T>
bool has_tensor(const T& value, bool (*test)(const at::Tensor&)) {
  if constexpr (std::is_same_v<T, at::Tensor>) return test(value);
  if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) return value && test(*value);
  if constexpr (std::is_same_v<T, at::ITensorListRef>) {
    for (const at::Tensor& each : value) {
      if (test(each)) return true;
    }
  }
  return false;
}

// Gives each argument in turn as the op's own kernel gets it.
struct Shards {
  const Operand* next;

  const at::Tensor& operator()(const at::Tensor& x) { return Call::is_operand(x) ? next++->shard() : x; }
  at::Tensor& operator()(at::Tensor& x) { return const_cast<at::Tensor&>((*this)(std::as_const(x))); }

  std::optional<at::Tensor> operator()(const std::optional<at::Tensor>& x) {
    return x ? std::optional((*this)(*x)) : x;
  }

  std::vector<at::Tensor> operator()(const at::ITensorListRef& list) {
    std::vector<at::Tensor> found;
    found.reserve(list.size());
    for (const at::Tensor& x : list) found.push_back((*this)(x));
    return found;
  }

  template <class T>
  const T& operator()(const T& other) {
    return other;
  }
};

// Reads `call`. Null unless it has a recipe with that ending, which the caller must then run.
inline std::shared_ptr<const Recipe> simple_recipe(const Op& op, Recipe::Ending ending, Call& call,
                                                   const auto&... args) {
  if (op.status != Op::DESCRIBED || !call.read_typed(&op, op.facts, args...)) return nullptr;
  std::shared_ptr<const Recipe> recipe = cache.find(call);
  if (!recipe || recipe->ending != ending || !recipe->suits(call)) return nullptr;
  hits.fetch_add(1, std::memory_order_relaxed);
  return recipe;
}

inline at::Tensor only_view(const Recipe& recipe, const Call& call) {
  const Step& step = recipe.steps.back();
  Reader reader{step.ints};
  return view_of(*call.operands[0].sharded, step.specs[0], reader);
}

inline void prepare_operands(const Recipe& recipe, Call& call) {
  for (const Step* step = recipe.steps.data(); step->prepares(); ++step) prepare(*step, call);
}

template <class Signature>
class TypedKernel;

template <class Result, class... Args>
class TypedKernel<Result(Args...)> : public c10::OperatorKernel {
 public:
  const c10::KernelFunction boxed;

  TypedKernel(const Op& op, const c10::OperatorHandle& handle, c10::KernelFunction boxed, bool is_early)
      : boxed(std::move(boxed)), op_(op), handle_(handle.typed<Result(Args...)>()), is_early_(is_early) {}

  Result operator()(DispatchKeySet keys, Args... args) {
    if (op_.status == Op::DESCRIBED && (has_tensor(args, is_sharded) || ...) && !is_mode_active()) {
      if (is_early_ && !may_skip(keys, args...)) {
        if (!op_.facts.is_view && (has_tensor(args, SavedTotals::is_large_term) || ...)) {
          return boxed.call<Result, Args...>(handle_, keys, args...);
        }
        at::impl::MaybeSetTLSOnEntryGuard snapshot;
        return handle_.redispatch(keys & AFTER_SNAPSHOT, args...);
      }
      Call call;
      if (const auto recipe = simple_recipe(op_, ending(), call, args...)) return run(*recipe, call, args...);
    }
    return boxed.call<Result, Args...>(handle_, keys, args...);
  }

 private:
  static constexpr bool IS_IN_PLACE = std::is_reference_v<Result>;
  const Op& op_;
  const c10::TypedOperatorHandle<Result(Args...)> handle_;
  const bool is_early_;

  Recipe::Ending ending() const {
    return IS_IN_PLACE ? Recipe::IN_PLACE : op_.facts.is_view ? Recipe::ONE_VIEW : Recipe::NEW_TENSORS;
  }

  bool may_skip(DispatchKeySet keys, const auto& first, const auto&... rest) const {
    if constexpr (IS_IN_PLACE) {
      if (first.is_inference()) return false;
    }
    return only_autograd_follows(op_.facts, keys) && !has_tensor(first, is_tracked) &&
           !(has_tensor(rest, is_tracked) || ...);
  }

  Result run(const Recipe& recipe, Call& call, Args... args) const {
    const Step& last = recipe.steps.back();
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      if (op_.facts.is_view) {
        at::Tensor view = only_view(recipe, call);
        shown(view);
        return view;
      }
    }
    c10::impl::ExcludeDispatchKeyGuard below(ABOVE_PYTHON);
    prepare_operands(recipe, call);
    Shards shards{call.operands.data()};
    std::tuple<decltype(shards(args))...> given{shards(args)...};  // braces keep the order
    Result result = std::apply([&](auto&... each) -> Result { return handle_.call(each...); }, given);
    if constexpr (IS_IN_PLACE) {
      call.count_writes();
      at::Tensor& self = std::get<0>(std::tie(args...));
      if (is_early_) self.unsafeGetTensorImpl()->bump_version();
      return self;
    } else {
      if constexpr (std::is_same_v<Result, at::Tensor>) {
        wrap({&result}, last);
      } else {
        std::apply([&](auto&... each) { wrap({&each...}, last); }, result);
      }
      return result;
    }
  }

  static void wrap(c10::ArrayRef<at::Tensor*> results, const Step& step) {
    TORCH_CHECK(results.size() <= step.specs.size(), "an op returned more tensors than its rule describes");
    for (size_t i = 0; i < results.size(); ++i) *results[i] = wrapped(std::move(*results[i]), step.specs[i]);
    for (at::Tensor* result : results) shown(*result);
  }
};

}  // namespace hd

// A caller that has boxed its arguments already goes straight to the boxed kernel.
template <class Signature, bool legacy>
struct c10::impl::make_boxed_from_unboxed_functor<hd::TypedKernel<Signature>, legacy> {
  static void call(OperatorKernel* kernel, const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    static_cast<hd::TypedKernel<Signature>*>(kernel)->boxed.callBoxed(op, keys, stack);
  }
};

namespace hd {

inline bool have_same_types(const std::vector<c10::Argument>& a, const std::vector<c10::Argument>& b) {
  auto is_written = [](const c10::Argument& x) { return x.alias_info() && x.alias_info()->isWrite(); };
  return std::ranges::equal(a, b, [&](const c10::Argument& x, const c10::Argument& y) {
    return *x.real_type() == *y.real_type() && is_written(x) == is_written(y);
  });
}

// Puts a typed kernel in front of `kernel`, if the op has the signature of `Example`.
template <class Example>
bool type_like(const Op& op, const c10::OperatorHandle& handle, c10::KernelFunction& kernel, bool is_early) {
  static const c10::FunctionSchema& known =
      c10::Dispatcher::singleton().findSchemaOrThrow(Example::name, Example::overload_name).schema();
  const c10::FunctionSchema& own = handle.schema();
  if (!have_same_types(own.arguments(), known.arguments())) return false;
  if (!have_same_types(own.returns(), known.returns())) return false;
  using Typed = TypedKernel<typename Example::schema>;
  try {
    kernel = c10::KernelFunction::makeFromUnboxedFunctor<false, Typed>(
        std::make_unique<Typed>(op, handle, kernel, is_early));
  } catch (const c10::Error&) {  // one schema can stand for several C++ types, as Tensor[] does
  }
  return true;
}

template <class... Examples>
void type_like_any(const Op& op, const c10::OperatorHandle& handle, c10::KernelFunction& kernel, bool is_early) {
  (type_like<Examples>(op, handle, kernel, is_early) || ...);
}

inline void add_types(const Op& op, const c10::OperatorHandle& handle, c10::KernelFunction& kernel,
                      bool is_early) {
  namespace ops = at::_ops;
  type_like_any<ops::relu, ops::mm, ops::add_Tensor, ops::add__Tensor, ops::mul_Scalar, ops::view,
                ops::expand, ops::transpose_int, ops::slice_Tensor, ops::sum_dim_IntList, ops::_softmax,
                ops::cat, ops::native_layer_norm, ops::unsqueeze, ops::slice_backward, ops::clone,
                ops::addmm, ops::_to_copy>(op, handle, kernel, is_early);
}

}  // namespace hd
