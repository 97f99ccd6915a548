// Files what Python gives for a call that it has just run: a recipe, and perhaps its family.
#pragma once

#include "cache.h"

namespace hd {

// Views are replayed from where this call's results lie in its input.
inline bool learn_views(Step& step, const Call& call, py::handle result) {
  const Sharded* x = call.operands[0].sharded;
  const py::tuple items = step.kind == Step::TAKE_VIEWS
                              ? py::tuple(py::reinterpret_borrow<py::object>(result))
                              : py::tuple(py::make_tuple(result));
  if (items.empty() || items.size() != step.specs.size()) return false;
  for (size_t i = 0; i < items.size(); ++i) {
    const Sharded* view = Sharded::of(items[i].cast<at::Tensor>());
    if (!x || !view || view->spec != step.specs[i]) return false;
    if (!view->local.is_alias_of(x->local) || view->dtype() != x->dtype()) return false;
    step.ints.push_back(view->storage_offset() - x->storage_offset());
    step.ints.push_back(view->local.storage_offset() - x->local.storage_offset());
    step.ints.append(view->local.strides().begin(), view->local.strides().end());
  }
  return true;
}

inline void learn_family(Op& op, const Outline& outline, std::shared_ptr<const Recipe> example,
                         py::handle given) {
  if (outline.key.empty() || !families.wants_one(outline)) return;
  const py::object found = given.attr("generalize")(given, tuple_of(outline.numbers));
  if (found.is_none()) return;
  Family family{{}, ints(found.attr("outputs")), std::move(example)};
  const Ints code = ints(found.attr("program"));
  for (size_t i = 0; i < code.size(); i += 4) {
    family.program.push_back({Instruction::Code(code[i]), code[i + 1], code[i + 2], uint64_t(code[i + 3])});
  }
  if (!family.reproduces(outline.numbers)) return;
  families.insert(outline, std::move(family));
  op.has_families = true;
}

// `given` is a recipes.Recipe.
inline void learn(Op& op, c10::ArrayRef<c10::IValue> arguments, SpecPtr goal, py::handle given,
                  py::handle result, size_t limit) {
  cache.limit = limit;
  if (op.status != Op::DESCRIBED) {
    const py::object facts = given.attr("facts");
    op.facts = {facts.attr("by_type").cast<uint64_t>(), facts.attr("sized").cast<uint64_t>(),
                facts.attr("written").cast<uint64_t>(), facts.attr("is_view").cast<bool>(),
                facts.attr("asks_autograd").cast<bool>()};
    op.status = Op::DESCRIBED;
  }
  const Specs inputs = specs_of(given.attr("inputs"));
  Call call;
  call.goal = std::move(goal);
  call.planned = inputs;
  if (!call.read(&op, op.facts, arguments) || call.operands.size() != inputs.size()) return;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const SpecPtr* spec = call.operands[i].spec;
    if (spec && *spec != inputs[i]) return;  // Python ran the plan on other operands
  }
  if (cache.find(call)) return;
  auto recipe = std::make_shared<Recipe>();
  recipe->file_under(call);
  recipe->combines_losses = given.attr("combines_losses").cast<bool>();
  for (py::handle item : given.attr("steps")) {
    Step step{Step::Kind(item.attr("kind").cast<int>()), item.attr("number").cast<size_t>(),
              specs_of(item.attr("specs")), ints(item.attr("ints"))};
    if (step.takes_views() && !learn_views(step, call, result)) return;
    if (!item.attr("function").is_none()) {
      step.function = std::make_shared<Function>();
      step.function->object = item.attr("function");
      recipe->communicates = true;
    }
    recipe->steps.push_back(std::move(step));
  }
  recipe->classify();
  cache.insert(call.hash(), recipe);
  if (!given.attr("generalize").is_none()) learn_family(op, Outline(op, arguments, call), recipe, given);
}

}  // namespace hd
