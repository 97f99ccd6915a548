// The Python face of native replay. __init__.py is its only caller.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include "bucket_filler.h"
#include "learn.h"
#include "pipeline.h"
#include "random.h"
#include "replay.h"
#include "stand_in.h"

namespace hd {
namespace {

// Only torch's CUDA builds have this in Python, and an older torch can't take the error back.
template <class Storage>
void set_access_error(Storage* storage, std::optional<std::string> message) {
  if constexpr (requires { storage->clear_data_ptr_access_error_msg_(); }) {
    if (message) return storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
    storage->clear_data_ptr_access_error_msg_();
  }
}

Sharded& sharded(const at::Tensor& tensor) {
  Sharded* found = Sharded::of(tensor);
  TORCH_CHECK_TYPE(found, "expected a ShardedTensor that native replay made");
  return *found;
}

py::object to_python(const at::Tensor& tensor) {
  adopt(tensor);
  return py::cast(tensor);
}

// Native code trusts a shard to have the shape that its Spec says.
SpecPtr spec_for(const at::Tensor& local, py::handle object) {
  SpecPtr spec = Spec::of(object);
  TORCH_CHECK(local.sizes() == c10::IntArrayRef(spec->local_sizes) && local.dtype() == spec->dtype,
              "a shard of ", local.dtype(), local.sizes(), " doesn't fit ", py::repr(object));
  return spec;
}

// `_local`, `_spec` and `_alias_state`. A wrapper that wrapper.py made keeps them in its __dict__.
enum Field : intptr_t { LOCAL, SPEC, STATE };
const char* const FIELDS[] = {"_local", "_spec", "_alias_state"};

PyObject* get_field(PyObject* self, void* closure) {
  HANDLE_TH_ERRORS
  const auto field = static_cast<Field>(reinterpret_cast<intptr_t>(closure));
  py::object found;
  if (const Sharded* x = Sharded::of(THPVariable_Unpack(self))) {
    if (field == LOCAL) return THPVariable_Wrap(x->local);
    found = field == SPEC ? x->spec->object() : x->state_if_any() ? py::cast(x->state()) : py::none();
  } else {
    py::dict fields = py::handle(self).attr("__dict__");
    if (field != STATE && !fields.contains(FIELDS[field])) {
      return PyErr_Format(PyExc_AttributeError, "%s", FIELDS[field]);
    }
    found = fields.attr("get")(FIELDS[field]);
  }
  return found.release().ptr();
  END_HANDLE_TH_ERRORS
}

int set_field(PyObject* self, PyObject* raw, void* closure) {
  HANDLE_TH_ERRORS
  const auto field = static_cast<Field>(reinterpret_cast<intptr_t>(closure));
  TORCH_CHECK_TYPE(raw, FIELDS[field], " can't be deleted");
  py::handle value(raw);
  Sharded* x = Sharded::of(THPVariable_Unpack(self));
  if (!x) {
    py::handle(self).attr("__dict__")[FIELDS[field]] = value;
  } else if (field == LOCAL) {
    x->local = value.cast<at::Tensor>();
  } else if (field == SPEC) {
    x->spec = Spec::of(value);
  } else {
    x->set_state(value.is_none() ? AliasStatePtr() : value.cast<AliasStatePtr>());
  }
  return 0;
  END_HANDLE_TH_ERRORS_RET(-1)
}

template <py::object AliasState::* field>
py::object get_object(const AliasState& state) {
  return state.*field ? state.*field : py::none();
}

template <py::object AliasState::* field>
void set_object(AliasState& state, py::object value) {
  state.*field = std::move(value);
}

// Torch asks every argument for `__torch_function__` by a C string. Without this slot, it makes a
// new Python string each time, which the type's cache of attributes doesn't know.
PyObject* get_attribute(PyObject* self, char* name) {
  static PyObject* const usual = PyUnicode_InternFromString("__torch_function__");
  if (std::strcmp(name, "__torch_function__") == 0) {
    PyObject* found = _PyType_Lookup(Py_TYPE(self), usual);  // a built-in function needs no binding
    return found && PyCFunction_Check(found) ? Py_NewRef(found) : PyObject_GetAttr(self, usual);
  }
  const auto other = py::reinterpret_steal<py::object>(PyUnicode_FromString(name));
  return other ? PyObject_GetAttr(self, other.ptr()) : nullptr;
}

void install(py::handle cls, py::handle observed) {
  static PyGetSetDef fields[3];
  observer_test = observed.inc_ref().ptr();
  tensor_class = reinterpret_cast<PyTypeObject*>(cls.inc_ref().ptr());
  tensor_class->tp_getattr = get_attribute;
  for (intptr_t i = 0; i < 3; ++i) {
    fields[i] = {FIELDS[i], get_field, set_field, nullptr, reinterpret_cast<void*>(i)};
    cls.attr(FIELDS[i]) =
        py::reinterpret_steal<py::object>(PyDescr_NewGetSet(tensor_class, &fields[i]));
  }
  hook_aten();
}

// The op that Python is working on, if that is `name` and native code passed it on.
Miss* miss_of(const std::string& name) {
  if (!hooked.contains(name)) {
    const size_t dot = name.find('.');
    hook({name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)});
  }
  Miss* miss = Miss::current;
  return miss && miss->op.name == name && !miss->arguments.empty() ? miss : nullptr;
}

void add_recipe(const std::string& name, py::handle given, py::handle result, size_t limit) {
  Miss* miss = miss_of(name);
  if (miss) learn(miss->op, miss->arguments, nullptr, given, result, limit);
}

// A move into another layout is filed like an op. Its label is an argument, and so in the key.
Op& moving = *new Op;

// None if the move needs Python.
py::object replay_move(const at::Tensor& x, py::handle goal, const std::string& label, bool copies) {
  if (!Sharded::of(x) || is_mode_active()) return py::none();
  torch::jit::Stack stack{x, label, copies};
  Call call;
  call.goal = Spec::of(goal);
  const auto recipe = recipe_for(moving, stack, call);
  if (!recipe) return py::none();
  {
    py::gil_scoped_release released;
    recipe->run(nullptr, call, stack.size(), stack);
  }
  return py::cast(stack[0].toTensor());
}

// Transforms and tracers show in the thread's keys.
py::object copy_untracked(const at::Tensor& x, py::handle goal, const std::string& label) {
  const uint64_t included = c10::impl::tls_local_dispatch_key_set().included_.raw_repr();
  if (included & ~c10::default_included_set.raw_repr() || is_tracked(x)) return py::none();
  return replay_move(x, goal, label, true);
}

void add_move(const at::Tensor& x, py::handle goal, const std::string& label, bool copies,
              py::handle given, size_t limit) {
  learn(moving, torch::jit::Stack{x, label, copies}, Spec::of(goal), given, py::none(), limit);
}

std::pair<at::Tensor, at::Tensor> factors_of(py::handle node) {
  TORCH_CHECK_TYPE(torch::autograd::THPCppFunction_Check(node.ptr()), "expected a node that C++ made");
  const auto owned = reinterpret_cast<torch::autograd::THPCppFunction*>(node.ptr())->cdata;
  py::gil_scoped_release released;
  const auto [rows, columns] = dynamic_cast<LinearBackward&>(*owned).factors();
  return {shown(rows), shown(columns)};
}

}  // namespace
}  // namespace hd

PYBIND11_MODULE(hyper_dtensor_native, m) {
  using namespace hd;
  py::class_<AliasState, AliasStatePtr>(m, "AliasState")
      .def(py::init([](at::Tensor root, py::handle spec) {
        return c10::make_intrusive<AliasState>(std::move(root), Spec::of(spec));
      }))
      .def_readwrite("root", &AliasState::root)
      .def_readwrite("total", &AliasState::total)
      .def_readwrite("version", &AliasState::version)
      .def_property_readonly("spec", [](const AliasState& c) { return c.spec->object(); })
      .def_property(
          "flags", [](const AliasState& c) { return c.flags.load(); }, [](AliasState& c, int g) { c.flags = g; })
      .def_property("extras", get_object<&AliasState::extras>, set_object<&AliasState::extras>)
      .def_property("wait", get_object<&AliasState::wait>, set_object<&AliasState::wait>);
  py::class_<BucketFiller>(m, "BucketFiller")
      .def(py::init<py::handle>())
      .def("close", &BucketFiller::close)
      .def("__len__", &BucketFiller::size)
      .def("gradients", &BucketFiller::gradients)
      .def("end_waits", &BucketFiller::end_waits)
      .def_static("take", &BucketFiller::take);

  m.def("install", install);
  m.def("rewrite_masks", [](py::handle rewrite) {
    with_split_mask = rewrite.inc_ref().ptr();
    hook_composite<at::_ops::scaled_dot_product_attention, AttentionKernel>();
  });
  m.def("fuse_gradients", [](py::handle test, py::handle hook) {
    may_add_in_place = test.inc_ref().ptr();
    leaf_hook = hook.inc_ref().ptr();
  });
  m.def("factors_of", torch::wrap_pybind_function(factors_of));
  m.def("skip", skip);
  m.def("pass_gradient_to", pass_gradient_to);
  m.def("link_stand_in", link_stand_in);
  m.def("new", [](const at::Tensor& local, py::handle spec, int64_t offset) {
    return to_python(Sharded::fresh(local, spec_for(local, spec), offset));
  });
  m.def("view", [](const at::Tensor& base, const at::Tensor& local, py::handle spec, int64_t at) {
    return to_python(sharded(base).view(local, spec_for(local, spec), at));
  });
  m.def("set_access_error", [](const at::Tensor& x, std::optional<std::string> message) {
    set_access_error(x.storage().unsafeGetStorageImpl(), std::move(message));
  });
  m.def("add_recipe", add_recipe);
  m.def("move", torch::wrap_pybind_function(replay_move));
  m.def("copy_untracked", torch::wrap_pybind_function(copy_untracked));
  m.def("add_move", add_move);
  m.def("decompose", [](const std::string& name) {
    if (Miss* miss = miss_of(name)) miss->op.status = Op::DECOMPOSES;
  });
  m.def("forget", [] {
    for (auto& [name, op] : hooked) {
      if (op.status == Op::DECOMPOSES) op.status = Op::UNKNOWN;
    }
    cache.clear();
    families.clear();
  });
  m.def("hits", [] { return hits.load(); });
  m.def("hash_into", hash_into);
  m.def("size", [] { return cache.size(); });
}
