// The C++ interpreter of a plan's steps. execution/steps.py has the Python one.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/stack.h>

#include "key.h"

namespace hd {

// Python's test of whether something must be told of collectives, as explain() must.
inline PyObject* observer_test = nullptr;

inline bool is_observed() {
  Gil gil;
  return checked(PyObject_CallNoArgs(observer_test)).ptr() != Py_False;
}

struct Function {
  py::object object;
  ~Function() { drop(object); }
};

// A recipes.NativeStep, which says what `ints` holds for each kind.
struct Step {
  enum Kind {
    NARROW, PACK, ZEROS, BLANK, COLLECTIVE, REMEMBER, SET_BOOL, SET_INT, SET_INTS, LOCATE_ROWS,
    LOCATE_CLASSES, RUN_KERNEL, SKIP_KERNEL, MASK_ROWS, DIVIDE_TOTALS, COUNT_WRITES, BUMP_VERSIONS, WRAP,
    COPY, SHARE, TAKE_VIEW, TAKE_VIEWS, RETURN_SELF, DECOMPOSE
  } kind;
  size_t number;  // of an operand, or of an argument
  Specs specs;    // for WRAP, null leaves a result as it is
  Ints ints;
  std::shared_ptr<Function> function;

  bool prepares() const { return kind <= REMEMBER; }  // an operand, and needs nothing else
  bool takes_views() const { return kind == TAKE_VIEW || kind == TAKE_VIEWS; }
};

inline void decompose(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
}

inline c10::ArrayRef<c10::IValue> items(const c10::IValue& value) {
  return value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value);
}

// The keys that __torch_dispatch__ runs without.
constexpr auto ABOVE_PYTHON = c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
                              (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python) |
                               c10::DispatchKeySet(c10::DispatchKey::Python));

inline at::Tensor narrowed(const at::Tensor& shard, const Step& step) {
  int64_t offset = shard.storage_offset();
  for (size_t d = 0; d < step.ints.size(); ++d) offset += step.ints[d] * shard.strides()[d];
  return window(shard, step.specs[0]->local_sizes, shard.strides(), offset);
}

// `comm` starts and awaits it, so backends' limits, counts, timeouts and captures have one home.
inline at::Tensor exchanged(const at::Tensor& shard, const Step& step) {
  Reader reader{step.ints};
  const bool may_share = reader.next();
  const Side sent(reader), received(reader);
  at::Tensor flat = sent.pack(shard, *step.specs[0], may_share);
  {
    Gil gil;
    const py::object result = checked(PyObject_CallFunctionObjArgs(
        step.function->object.ptr(), checked(THPVariable_Wrap(flat)).ptr(), tuple_of(sent.sizes).ptr(),
        tuple_of(received.sizes).ptr(), nullptr));
    flat = result.cast<at::Tensor>();
  }
  return received.unpack(flat, *step.specs[1]);
}

// As reduction_cache.remember does, for an operand that `Recipe::may_remember` accepts.
inline void remember(const Operand& operand) {
  Gil gil;
  const AliasStatePtr state = operand.sharded->state();
  state->version = state->root_version();
  state->total = operand.replacement;
  state->flags |= SUM;
}

inline void prepare(const Step& step, Call& call) {
  Operand& x = call.operands[step.number];
  switch (step.kind) {
    case Step::NARROW: x.replacement = narrowed(x.shard(), step); return;
    case Step::PACK: x.replacement = packed(x.shard(), *step.specs[0]); return;
    case Step::ZEROS: x.replacement = blank(*step.specs[0], x.shard()).zero_(); return;
    case Step::BLANK: x.replacement = blank(*step.specs[0], x.shard()); return;
    case Step::COLLECTIVE: x.replacement = exchanged(x.shard(), step); return;
    default: return remember(x);
  }
}

inline at::Tensor wrapped(at::Tensor result, const SpecPtr& spec) {
  return spec && result.defined() ? Sharded::fresh(packed(std::move(result), *spec), spec) : result;
}

// `reader` has the view's offset, and its shard's offset and strides.
inline at::Tensor view_of(const Sharded& x, const SpecPtr& spec, Reader& reader) {
  const int64_t offset = x.storage_offset() + reader.next();
  const int64_t local_offset = x.local.storage_offset() + reader.next();
  const auto strides = reader.take(spec->local_sizes.size());
  return x.view(window(x.local, spec->local_sizes, strides, local_offset), spec, offset);
}

// One call, whose arguments lie on the stack from `base`, until its results do.
struct Frame {
  const c10::OperatorHandle* op;  // null for a move into another layout
  Call& call;
  torch::jit::Stack& stack;
  size_t base;
  // Letting go of a tensor that Python owns takes the GIL, so all of them go at once.
  c10::SmallVector<c10::IValue, 8> spent;
  at::Tensor source = op ? at::Tensor() : call.operands[0].shard();  // of that move
  at::Tensor elsewhere;  // marks the indices of a lookup that other ranks serve

  void run(const Step& step) {
    const Ints& n = step.ints;
    switch (step.kind) {
      case Step::SET_BOOL: stack[base + step.number] = n[0] != 0; return;
      case Step::SET_INT: stack[base + step.number] = n[0]; return;
      case Step::SET_INTS: stack[base + step.number] = c10::IntArrayRef(n); return;
      case Step::LOCATE_ROWS: return replace(step, Range{n[0], n[1], n[2]}.rows(shard(step), elsewhere));
      case Step::LOCATE_CLASSES: return replace(step, Range{n[0], n[1], n[2]}.classes(shard(step), n[3]));
      case Step::RUN_KERNEL: return run_kernel();
      case Step::SKIP_KERNEL: return give(blank(*step.specs[0], shard(step)).zero_());
      case Step::MASK_ROWS: return mask_rows(n[0]);
      case Step::DIVIDE_TOTALS: return divide_totals(step);
      case Step::COUNT_WRITES: return call.count_writes();
      case Step::BUMP_VERSIONS: return bump_versions();
      case Step::WRAP: return wrap(step.specs);
      case Step::SHARE: return give(Sharded::fresh(shard(step), step.specs[0]));
      case Step::COPY: return give(copy(step.specs[0]));
      case Step::TAKE_VIEW:
      case Step::TAKE_VIEWS: return give(views(step));
      case Step::RETURN_SELF: stack.back() = std::move(spent[0]); return;
      case Step::DECOMPOSE: return decompose(*op, stack);
      default: return prepare(step, call);
    }
  }

  // Gives the results their Python class.
  void adopt_results() {
    Gil gil;
    for (size_t i = base; i < stack.size(); ++i) {
      for (const c10::IValue& item : items(stack[i])) {
        if (item.isTensor() && Sharded::of(item.toTensor())) adopt(item.toTensor());
      }
    }
    spent.clear();
  }

 private:
  const at::Tensor& shard(const Step& step) const { return call.operands[step.number].shard(); }

  void replace(const Step& step, at::Tensor shard) {
    call.operands[step.number].replacement = std::move(shard);
  }

  // Adding -0.0 changes no value, not even -0.0.
  void mask_rows(int64_t trailing) {
    const at::Tensor& out = stack[base].toTensor();
    while (trailing--) elsewhere.unsqueeze_(-1);
    out.masked_fill_(elsewhere.to(out.device()), -0.0);
  }

  // As `_nll_mean` does in rules/coded/losses.py.
  void divide_totals(const Step& step) {
    const at::Tensor both = exchanged(at::stack({stack[base].toTensor(), stack[base + 1].toTensor()}), step);
    const at::Tensor weight = window(both, {}, {}, both.storage_offset() + 1);
    stack[base] = window(both, {}, {}, both.storage_offset()) / weight;
    stack[base + 1] = weight;
  }

  void give(c10::IValue result) {
    spent.push_back(std::move(stack[base]));
    stack.resize(base);
    stack.push_back(std::move(result));
  }

  at::Tensor copy(const SpecPtr& spec) const {
    const at::Tensor& shard = call.operands[0].shard();
    return Sharded::fresh(shard.is_alias_of(source) ? copied(shard, *spec) : packed(shard, *spec), spec);
  }

  c10::IValue views(const Step& step) const {
    const Sharded& x = *call.operands[0].sharded;
    Reader reader{step.ints};
    if (step.kind == Step::TAKE_VIEW) return view_of(x, step.specs[0], reader);
    c10::List<at::Tensor> list;
    list.reserve(step.specs.size());
    for (const SpecPtr& spec : step.specs) list.push_back(view_of(x, spec, reader));
    return list;
  }

  void run_kernel() {
    size_t next = 0;
    auto unwrap = [&](const c10::IValue& value) -> c10::IValue {
      return Call::holds_operand(value) ? c10::IValue(call.operands[next++].shard()) : value;
    };
    for (size_t i = base; i < stack.size(); ++i) {
      c10::IValue& value = stack[i];
      if (Call::holds_operand(value)) {
        spent.push_back(std::exchange(value, unwrap(value)));
      } else if (value.isList() && std::ranges::any_of(value.toListRef(), Call::holds_operand)) {
        c10::impl::GenericList list(value.toList().elementType());
        list.reserve(value.toListRef().size());
        for (const c10::IValue& item : value.toListRef()) list.push_back(unwrap(item));
        spent.push_back(std::exchange(value, std::move(list)));
      }
    }
    op->callBoxed(stack);
  }

  // Of the list that was the first argument.
  void bump_versions() const {
    for (const c10::IValue& item : items(spent[0])) {
      if (!item.toTensor().is_inference()) item.toTensor().unsafeGetTensorImpl()->bump_version();
    }
  }

  void wrap(const Specs& specs) {
    size_t next = 0;
    auto one = [&](c10::IValue value) -> c10::IValue {
      TORCH_CHECK(next < specs.size(), "an op returned more tensors than its rule describes");
      const SpecPtr& spec = specs[next++];
      return value.isTensor() ? c10::IValue(wrapped(std::move(value).toTensor(), spec)) : value;
    };
    for (size_t i = base; i < stack.size(); ++i) {
      if (stack[i].isList()) {
        c10::impl::GenericList list = stack[i].toList();
        for (size_t k = 0; k < list.size(); ++k) list.set(k, one(list.extract(k)));
      } else {
        stack[i] = one(std::move(stack[i]));
      }
    }
  }
};

struct Recipe {
  c10::SmallVector<uint64_t, 16> key;
  Specs inputs;  // keeps the addresses in the key taken
  std::vector<Step> steps;
  bool communicates = false, combines_losses = false;
  bool is_derived = false;  // from a family, which can give it again

  // What follows the steps that prepare operands, if it is one of the things that typed kernels do.
  enum Ending { OTHER, NEW_TENSORS, IN_PLACE, ONE_VIEW } ending = OTHER;

  void classify() {
    std::vector<Step::Kind> rest;
    for (const Step& step : steps) {
      if (!rest.empty() || !step.prepares()) rest.push_back(step.kind);
    }
    if (rest == std::vector{Step::RUN_KERNEL, Step::WRAP}) ending = NEW_TENSORS;
    if (rest == std::vector{Step::RUN_KERNEL, Step::COUNT_WRITES, Step::RETURN_SELF}) ending = IN_PLACE;
    if (rest == std::vector{Step::TAKE_VIEW}) ending = ONE_VIEW;
  }

  bool ends_with(Step::Kind kind) const { return steps.back().kind == kind; }

  void file_under(const Call& call) {
    key.assign(call.key.begin(), call.key.end());
    inputs.assign(call.goal != nullptr, call.goal);
    for (const Operand& operand : call.operands) {
      if (operand.spec) inputs.push_back(*operand.spec);
    }
  }

  // False if Python has more to do for this call than the steps. Its collectives are the same.
  bool suits(const Call& call) const {
    if (combines_losses && c10::GradMode::is_enabled() && std::ranges::any_of(call.operands, is_loss)) {
      return false;
    }
    if (!communicates) return true;
    Gil gil;
    for (const Step& step : steps) {
      if (step.function && call.operands[step.number].shard().is_meta()) return false;
      if (step.kind == Step::REMEMBER && !may_remember(*call.operands[step.number].sharded)) return false;
    }
    return !is_observed();
  }

  void run(const c10::OperatorHandle* op, Call& call, size_t count, torch::jit::Stack& stack) const {
    Frame frame{op, call, stack, stack.size() - count};
    if (ends_with(Step::DECOMPOSE)) return frame.run(steps[0]);
    if (steps[0].takes_views()) {
      frame.run(steps[0]);
    } else {
      c10::impl::ExcludeDispatchKeyGuard below(ABOVE_PYTHON);
      for (const Step& step : steps) frame.run(step);
    }
    if (!ends_with(Step::RETURN_SELF)) frame.adopt_results();
  }

 private:
  static bool is_loss(const Operand& operand) {
    return operand.spec && (*operand.spec)->reduced && operand.tensor->requires_grad();
  }

  // Whether its total is that of all its aliases, and nothing else rides on its reduction.
  static bool may_remember(const Sharded& x) {
    const AliasState* state = x.state_if_any();
    if (!state || !x.spec->is_dense) return x.spec->is_dense;
    const Spec& root = *state->spec;
    const bool covers_root = root.dtype == x.spec->dtype && root.nbytes == x.spec->nbytes;
    return covers_root && root.is_dense && !state->has_extras();
  }
};

}  // namespace hd
