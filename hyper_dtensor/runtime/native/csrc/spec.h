// The C++ form of layout/spec.py. A family makes Specs that Python may never need to see.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/python_variable.h>

#include <memory>

namespace hd {

using Ints = c10::SmallVector<int64_t, 6>;

struct Gil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~Gil() { PyGILState_Release(state); }
};

// Drops a Python reference from any thread. At exit there is nothing left to free.
inline void drop(py::object& object) {
  PyObject* raw = object.release().ptr();
  if (raw && Py_IsInitialized()) {
    Gil gil;
    Py_DECREF(raw);
  }
}

// Takes a new reference from Python's C API. Autograd's threads can pass this kind of error on.
inline py::object checked(PyObject* result) {
  if (result) return py::reinterpret_steal<py::object>(result);
  python_error error;
  error.persist();
  throw std::move(error);
}

inline Ints ints(py::handle values) {
  Ints found;
  for (py::handle n : values) found.push_back(n.cast<int64_t>());
  return found;
}

inline py::tuple tuple_of(c10::IntArrayRef values) {
  py::tuple found(values.size());
  for (size_t i = 0; i < values.size(); ++i) found[i] = values[i];
  return found;
}

// Reads a list of numbers from its front.
struct Reader {
  c10::IntArrayRef left;

  c10::IntArrayRef take(size_t count) {
    const c10::IntArrayRef taken = left.slice(0, count);
    left = left.slice(count);
    return taken;
  }

  int64_t next() { return take(1)[0]; }
};

class Spec;
using SpecPtr = std::shared_ptr<Spec>;
using Specs = c10::SmallVector<SpecPtr, 2>;

// There is one for each form and numbers, so its address can be a key. Methods need the GIL.
class Spec : public std::enable_shared_from_this<Spec> {
 public:
  py::object form;
  const PyObject* mesh = nullptr;  // which `form` keeps alive
  using Numbers = c10::SmallVector<int64_t, 12>;
  Numbers numbers;
  Ints sizes, strides, local_sizes, local_strides;
  caffe2::TypeMeta dtype;
  size_t nbytes = 0;
  bool is_split = false, is_dense = false, has_copies = false;
  SpecPtr reduced;  // set if a reduction is pending

  // A grad_routes.Slot, once a bucket has asked for it. `key` is None if there is none.
  struct {
    py::object key;
    int64_t nbytes, length, divisor;
  } slot;

  static SpecPtr of(py::handle object) {
    if (auto it = by_object().find(object.ptr()); it != by_object().end()) {
      if (SpecPtr alive = it->second.lock()) return alive;
    }
    auto made = std::make_shared<Spec>();
    made->form = object.attr("form");
    made->mesh = object.attr("mesh").ptr();
    made->dtype = c10::scalarTypeToTypeMeta(object.attr("dtype").cast<at::ScalarType>());
    made->is_split = py::len(object.attr("sharded_axes")) > 0;
    TORCH_CHECK(py::len(object.attr("shape")) == py::len(object.attr("strides")),
                "a Spec needs one stride per dim");
    made->has_copies = object.attr("has_copies").cast<bool>();
    made->is_dense = object.attr("is_dense").cast<bool>();
    made->measure(ints(object.attr("numbers")), ints(object.attr("shape")),
                  ints(object.attr("local_shape")), ints(object.attr("local_strides")));
    if (py::len(object.attr("partial"))) made->reduced = of(object.attr("reduced"));
    // Reading attributes can let another thread in, so the table is asked only now.
    SpecPtr spec = find(made->form, made->numbers);
    if (!spec) spec = interned(std::move(made));
    spec->attach(object);
    return spec;
  }

  // The Python Spec, which is made when it is first asked for.
  py::object object() {
    if (!object_) attach(form.attr("with_numbers")(tuple_of(numbers)));
    return object_;
  }

  // The Spec of this form and density that `reader` describes, as families.py lists it.
  SpecPtr resized(Reader& reader) const {
    const Reader start = reader;
    const auto own = reader.take(numbers.size()), shape = reader.take(sizes.size());
    const auto local = reader.take(local_sizes.size()), steps = reader.take(local_sizes.size());
    if (SpecPtr spec = find(form, own)) return spec;
    auto made = std::make_shared<Spec>();
    made->form = form;
    made->mesh = mesh;
    made->dtype = dtype;
    made->is_split = is_split;
    made->has_copies = has_copies;
    made->is_dense = is_dense;
    made->measure(own, shape, local, steps);
    if (Reader again = start; reduced) made->reduced = reduced->resized(again);
    return interned(std::move(made));
  }

  ~Spec() {
    if (Py_IsInitialized()) {
      Gil gil;
      erase_if_expired(by_object(), object_.ptr());
      erase_if_expired(by_content(), content(form, numbers));
      object_ = py::object();
      form = py::object();
      slot.key = py::object();
    }
    slot.key.release();
    object_.release();
    form.release();
  }

 private:
  py::object object_;

  // Flat, with no small allocations that last. In glibc's heap those would keep the memory of freed
  // tensors from merging, and so from serving the next and larger ones.
  using Content = std::tuple<PyObject*, Numbers>;
  struct ContentHash {
    size_t operator()(const Content& key) const {
      return c10::get_hash(std::get<0>(key), c10::IntArrayRef(std::get<1>(key)));
    }
  };

  static ska::flat_hash_map<PyObject*, std::weak_ptr<Spec>>& by_object() {
    static auto* found = new std::remove_reference_t<decltype(by_object())>;
    return *found;
  }

  static ska::flat_hash_map<Content, std::weak_ptr<Spec>, ContentHash>& by_content() {
    static auto* found = new std::remove_reference_t<decltype(by_content())>;
    return *found;
  }

  static void erase_if_expired(auto& table, const auto& key) {
    if (auto it = table.find(key); it != table.end() && it->second.expired()) table.erase(it);
  }

  static Content content(py::handle form, c10::IntArrayRef numbers) { return {form.ptr(), Numbers(numbers)}; }

  static SpecPtr find(py::handle form, c10::IntArrayRef numbers) {
    const auto it = by_content().find(content(form, numbers));
    return it == by_content().end() ? nullptr : it->second.lock();
  }

  static SpecPtr interned(SpecPtr spec) {
    by_content()[content(spec->form, spec->numbers)] = spec;
    return spec;
  }

  void attach(py::handle object) {
    TORCH_CHECK(!object_ || object_.is(object), "two Specs have one form and the same numbers");
    object_ = py::reinterpret_borrow<py::object>(object);
    by_object()[object.ptr()] = weak_from_this();
  }

  void measure(c10::IntArrayRef own, c10::IntArrayRef shape, c10::IntArrayRef local,
               c10::IntArrayRef steps) {
    numbers = Numbers(own);
    sizes = Ints(shape);
    strides = Ints(own.slice(own.size() - shape.size()));
    local_sizes = Ints(local);
    local_strides = Ints(steps);
    int64_t length = 1;
    for (size_t d = 0; d < sizes.size() && length; ++d) {
      length = sizes[d] ? length + (sizes[d] - 1) * strides[d] : 0;
    }
    nbytes = length * dtype.itemsize();
  }
};

inline Specs specs_of(py::handle objects) {
  Specs found;
  for (py::handle each : objects) found.push_back(each.is_none() ? nullptr : Spec::of(each));
  return found;
}

}  // namespace hd
