// A recipe for many sizes: a program that planning left, and the recipe whose numbers it replaces.
#pragma once

#include "recipe.h"

namespace hd {

// An instruction of planner/tracing.py. Its operands are the results of earlier ones.
struct Instruction {
  enum Code { INPUT, CONSTANT, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, LESS, EQUAL } code;
  int64_t a, b;
  uint64_t expected;  // 0, 1, or 2 for any other result
};

struct Family {
  std::vector<Instruction> program;
  Ints outputs;  // the instructions that give the steps' numbers
  std::shared_ptr<const Recipe> example;

  // False if planning would take another path for these inputs.
  bool evaluate(c10::IntArrayRef inputs, std::vector<int64_t>& values) const {
    values.clear();
    for (const Instruction& each : program) {
      int64_t value = each.code == Instruction::INPUT ? inputs.at(each.a) : each.a;
      const bool is_leaf = each.code <= Instruction::CONSTANT;
      if (!is_leaf && !apply(each.code, values[each.a], values[each.b], value)) return false;
      if (std::min<uint64_t>(value, 2) != each.expected) return false;
      values.push_back(value);
    }
    return true;
  }

  // The recipe for the `values` that `evaluate` gave. Needs the GIL.
  std::shared_ptr<Recipe> derive(const std::vector<int64_t>& values) const {
    c10::SmallVector<int64_t, 64> numbers;
    for (int64_t i : outputs) numbers.push_back(values[i]);
    Reader reader{numbers};
    auto recipe = std::make_shared<Recipe>(*example);
    recipe->is_derived = true;
    for (Step& step : recipe->steps) {
      for (SpecPtr& spec : step.specs) spec = spec ? spec->resized(reader) : nullptr;
      step.ints = Ints(reader.take(step.ints.size()));
    }
    return recipe;
  }

  // Whether it gives its own example back. This makes no Spec, which might be a wrong one.
  bool reproduces(c10::IntArrayRef inputs) const {
    std::vector<int64_t> values, wanted;
    auto want = [&](c10::IntArrayRef some) { wanted.insert(wanted.end(), some.begin(), some.end()); };
    for (const Step& step : example->steps) {
      for (const SpecPtr& spec : step.specs) {
        if (!spec) continue;
        want(spec->numbers);
        for (auto* some : {&spec->sizes, &spec->local_sizes, &spec->local_strides}) want(*some);
      }
      want(step.ints);
    }
    if (!evaluate(inputs, values) || outputs.size() != wanted.size()) return false;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (values.at(outputs[i]) != wanted[i]) return false;
    }
    return true;
  }

 private:
  // As Python's integers do. False if the result doesn't fit, or Python would raise.
  static bool apply(Instruction::Code code, int64_t a, int64_t b, int64_t& result) {
    switch (code) {
      case Instruction::ADD: return !__builtin_add_overflow(a, b, &result);
      case Instruction::SUBTRACT: return !__builtin_sub_overflow(a, b, &result);
      case Instruction::MULTIPLY: return !__builtin_mul_overflow(a, b, &result);
      case Instruction::LESS: result = a < b; return true;
      case Instruction::EQUAL: result = a == b; return true;
      default: break;
    }
    if (b == 0 || (b == -1 && a == INT64_MIN)) return false;
    const bool rounds = a % b != 0 && (a < 0) != (b < 0);
    result = code == Instruction::DIVIDE ? a / b - rounds : a % b + rounds * b;
    return true;
  }
};

}  // namespace hd
